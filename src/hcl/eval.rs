//! Expressions. Every step and every byte made is paid for, so that no configuration runs away.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use hcl_edit::expr::{BinaryOp, BinaryOperator, Expression, ForExpr, Object, ObjectKey};
use hcl_edit::expr::{Traversal, TraversalOperator, UnaryOperator};
use hcl_edit::structure::Body;

use super::Severity::{Fatal, Invalid, Unsupported};
use super::{File, Loader, Map, Module, Outcome, Problem, Value};
use super::{functions, template, terragrunt, variables};

/// What one stack may spend, counted in bytes made and 32 for each step.
const FUEL: usize = 64 << 20;
const DEPTH_LIMIT: usize = 256;

pub(super) struct Evaluator<'a> {
    pub loader: &'a Loader,
    module: Option<&'a Module<'a>>,
    /// What a unit that is not generated yet will see as `values`.
    pub values: Option<Map>,
    pub has_read_variables: Cell<bool>,
    scopes: RefCell<Vec<Rc<Scope>>>,
    fuel: Cell<usize>,
    depth: Cell<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Stack,
    Included,
    /// Loaded by `read_terragrunt_config`, or a file of plain values.
    Read,
    /// One of Terraform's own files.
    Module,
}

/// One file, as evaluated for one stack.
pub(super) struct Scope {
    pub id: usize,
    pub file: Arc<File>,
    /// What `get_terragrunt_dir` returns.
    pub dir: PathBuf,
    pub role: Role,
    /// `None` marks a local that is being evaluated.
    locals: RefCell<HashMap<String, Option<Outcome<Value>>>>,
}

/// A scope with the variables that `for` and `templatefile` bind.
#[derive(Clone, Copy)]
pub(super) struct At<'a> {
    pub scope: &'a Scope,
    pub bound: Option<(&'a Map, &'a At<'a>)>,
}

impl Scope {
    pub fn at(&self) -> At<'_> {
        let (scope, bound) = (self, None);
        At { scope, bound }
    }

    pub fn source(&self, item: &impl hcl_edit::Span) -> &str {
        let text = item.span().and_then(|span| self.file.text.get(span));
        text.unwrap_or_default()
    }
}

impl At<'_> {
    pub fn with<'b>(&'b self, variables: &'b Map) -> At<'b> {
        let (scope, bound) = (self.scope, Some((variables, self)));
        At { scope, bound }
    }

    fn lookup(&self, name: &str) -> Option<&Value> {
        self.bound
            .and_then(|(variables, outer)| variables.get(name).or_else(|| outer.lookup(name)))
    }
}

impl<'a> Evaluator<'a> {
    pub fn of_module(module: &'a Module<'a>) -> Self {
        let mut evaluator = Self::new(module.loader);
        evaluator.module = Some(module);
        evaluator
    }

    pub fn new(loader: &'a Loader) -> Self {
        Self::with_values(loader, None)
    }

    pub fn with_values(loader: &'a Loader, values: Option<Map>) -> Self {
        Self {
            loader,
            module: None,
            values,
            has_read_variables: Cell::new(false),
            scopes: RefCell::default(),
            fuel: Cell::new(FUEL),
            depth: Cell::new(0),
        }
    }

    pub fn enter(&self, file: Arc<File>, dir: &Path, role: Role) -> Rc<Scope> {
        let mut scopes = self.scopes.borrow_mut();
        let is_same =
            |s: &&Rc<Scope>| Arc::ptr_eq(&s.file, &file) && s.dir == dir && s.role == role;
        if let Some(known) = scopes.iter().find(is_same) {
            return known.clone();
        }
        let scope = Rc::new(Scope {
            id: scopes.len(),
            file,
            dir: dir.to_owned(),
            role,
            locals: RefCell::default(),
        });
        scopes.push(scope.clone());
        scope
    }

    pub fn scope(&self, id: usize) -> Rc<Scope> {
        self.scopes.borrow()[id].clone()
    }

    pub fn spend(&self, bytes: usize) -> Outcome<()> {
        self.fuel.set(self.fuel.get().saturating_sub(bytes));
        match self.fuel.get() {
            0 => Err(Fatal.because("the evaluation runs past the limit of 64 MiB")),
            _ => Ok(()),
        }
    }

    pub fn copy(&self, value: &Value) -> Outcome<Value> {
        self.spend(value.weight())?;
        value.clone().raise()
    }

    fn nested<T>(&self, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        self.spend(32)?;
        if self.depth.get() >= DEPTH_LIMIT {
            return Err(Fatal.because(format!(
                "the evaluation nests deeper than the limit of {DEPTH_LIMIT} levels"
            )));
        }
        self.depth.set(self.depth.get() + 1);
        let result = work();
        self.depth.set(self.depth.get() - 1);
        result
    }

    pub fn eval(&self, at: At<'_>, expression: &Expression) -> Outcome<Value> {
        let result = self.nested(|| self.dispatch(at, expression));
        result.map_err(|problem| problem.or_at(&at.scope.file, expression))
    }

    /// Evaluates an element of a collection.
    pub fn element(&self, at: At<'_>, expression: &Expression) -> Outcome<Value> {
        match self.eval(at, expression) {
            Err(problem) if self.fuel.get() == 0 => Err(problem),
            outcome => Ok(Value::deferred(outcome)),
        }
    }

    /// A body's attributes as an object.
    pub fn attributes(&self, at: At<'_>, body: &Body) -> Outcome<Map> {
        let mut map = Map::new();
        for attribute in body.attributes() {
            let value = self.element(at, &attribute.value)?;
            map.insert(attribute.key.to_string(), value);
        }
        Ok(map)
    }

    fn dispatch(&self, at: At<'_>, expression: &Expression) -> Outcome<Value> {
        Ok(match expression {
            Expression::Null(_) => Value::Null,
            Expression::Bool(flag) => Value::Bool(*flag.value()),
            Expression::Number(number) => {
                Value::Number(number.value().as_f64().unwrap_or(f64::NAN))
            }
            Expression::String(text) => self.spend(text.len()).map(|()| text.as_str().into())?,
            Expression::Array(items) => {
                let items = items.iter().map(|item| self.element(at, item));
                Value::List(items.collect::<Outcome<_>>()?)
            }
            Expression::Object(object) => self.object(at, object)?,
            Expression::StringTemplate(template) => template::template(self, at, template, false)?,
            Expression::HeredocTemplate(heredoc) => {
                template::template(self, at, &heredoc.template, true)?
            }
            Expression::Parenthesis(inner) => self.eval(at, inner.inner())?,
            Expression::Variable(name) => match (at.lookup(name), name.as_str(), self.module) {
                (Some(value), ..) => self.copy(value)?,
                (None, "local", _) => Value::Locals(at.scope.id),
                (None, name, Some(module)) if at.scope.role == Role::Module => {
                    variables::object(self, module, name)?
                }
                (None, name, _) => terragrunt::variable(self, at.scope, name)?,
            },
            Expression::Conditional(choice) => {
                let holds = self.eval(at, &choice.cond_expr)?.bool()?;
                let (yes, no) = (&choice.true_expr, &choice.false_expr);
                self.eval(at, if holds { yes } else { no })?
            }
            Expression::FuncCall(call) => functions::call(self, at, call)?,
            Expression::Traversal(traversal) => self.traverse(at, traversal)?,
            Expression::UnaryOp(operation) => {
                match (operation.operator.value(), self.eval(at, &operation.expr)?) {
                    (UnaryOperator::Neg, value) => Value::Number(-value.number()?),
                    (UnaryOperator::Not, value) => Value::Bool(!value.bool()?),
                }
            }
            Expression::BinaryOp(operation) => self.binary(at, operation)?,
            Expression::ForExpr(comprehension) => self.comprehension(at, comprehension)?,
        })
    }

    fn object(&self, at: At<'_>, object: &Object) -> Outcome<Value> {
        let mut entries = Map::new();
        for (key, value) in object.iter() {
            let key = match key {
                ObjectKey::Ident(name) => name.to_string(),
                ObjectKey::Expression(key) => self.eval(at, key)?.string()?,
            };
            entries.insert(key, self.element(at, value.expr())?);
        }
        Ok(Value::Map(entries))
    }

    fn traverse(&self, at: At<'_>, traversal: &Traversal) -> Outcome<Value> {
        let mut value = self.eval(at, &traversal.expr)?;
        for operator in &traversal.operators {
            let key = match operator.value() {
                TraversalOperator::GetAttr(name) => name.as_str().into(),
                TraversalOperator::Index(index) => self.eval(at, index)?,
                TraversalOperator::LegacyIndex(index) => Value::Number(*index.value() as f64),
                _ => return Err(Unsupported.because("tgstate does not evaluate splats")),
            };
            value = self.index(value, &key)?;
        }
        Ok(value)
    }

    pub fn index(&self, collection: Value, key: &Value) -> Outcome<Value> {
        let found = match collection {
            Value::Map(mut entries) => entries.remove(&key.string()?),
            Value::List(items) => usize::try_from(key.integer()?)
                .ok()
                .and_then(|index| items.into_iter().nth(index)),
            Value::Locals(scope) => self.local(&self.scope(scope), &key.string()?)?,
            Value::Config(scope) => {
                let (scope, key) = (self.scope(scope), key.string()?);
                Some(terragrunt::config_attribute(self, &scope, &key)?)
            }
            _ => None,
        };
        let name = key.string().unwrap_or_default();
        let missing = || Invalid.because(format!("there is no element `{name}`"));
        found.ok_or_else(missing)?.raise()
    }

    fn local(&self, scope: &Scope, name: &str) -> Outcome<Option<Value>> {
        match scope.locals.borrow().get(name) {
            Some(Some(known)) => {
                return self.copy(known.as_ref().map_err(Problem::clone)?).map(Some);
            }
            Some(None) => {
                return Err(Fatal.because(format!("`local.{name}` depends on itself in a cycle")));
            }
            None => {}
        }
        let mut blocks = scope.file.body.get_blocks("locals");
        let Some(attribute) = blocks.find_map(|block| block.body.get_attribute(name)) else {
            return self.local_beside(scope, name);
        };
        scope.locals.borrow_mut().insert(name.into(), None);
        let outcome = self.eval(scope.at(), &attribute.value);
        scope.locals.borrow_mut().insert(name.into(), Some(outcome));
        self.local(scope, name)
    }

    /// A module's files share their locals.
    fn local_beside(&self, scope: &Scope, name: &str) -> Outcome<Option<Value>> {
        let Some(module) = self.module else {
            return Ok(None);
        };
        for file in module.mentioning("locals")? {
            if file
                .body
                .get_blocks("locals")
                .any(|block| block.body.has_attribute(name))
            {
                return self.local(&self.enter(file, &scope.dir, Role::Module), name);
            }
        }
        Ok(None)
    }

    /// Turns a file's locals into an object, and leaves any other value as it is.
    pub fn shallow(&self, value: Value) -> Outcome<Value> {
        let Value::Locals(scope) = value else {
            return value.raise();
        };
        let scope = self.scope(scope);
        let blocks = scope.file.body.get_blocks("locals");
        let names = blocks.flat_map(|block| block.body.attributes());
        let local = |name: &str| {
            let value = self.local(&scope, name);
            Value::deferred(value.map(|value| value.unwrap_or(Value::Null)))
        };
        let entries = names.map(|attribute| (attribute.key.to_string(), local(&attribute.key)));
        Ok(Value::Map(entries.collect()))
    }

    /// Evaluates all that a value holds.
    pub fn deep(&self, value: Value) -> Outcome<Value> {
        let item = |item| self.deep(item);
        let entry = |(key, value)| Ok((key, self.deep(value)?));
        self.nested(|| match self.shallow(value)? {
            Value::List(all) => Result::from_iter(all.into_iter().map(item)).map(Value::List),
            Value::Map(all) => Result::from_iter(all.into_iter().map(entry)).map(Value::Map),
            Value::Config(_) => {
                Err(Unsupported.because("tgstate does not evaluate a whole configuration"))
            }
            value => Ok(value),
        })
    }

    fn binary(&self, at: At<'_>, operation: &BinaryOp) -> Outcome<Value> {
        use BinaryOperator::*;
        let [a, b] = [&operation.lhs_expr, &operation.rhs_expr].map(|side| self.eval(at, side));
        // Whether a failure beside `&&` or `||` counts differs between versions of Terragrunt.
        let unsure = |mut problem: Problem| {
            if problem.severity == Invalid {
                problem.severity = Unsupported;
            }
            problem
        };
        let (a, b) = (a.map_err(unsure)?, b.map_err(unsure)?);
        Ok(match operation.operator.value() {
            Eq => Value::Bool(self.deep(a)? == self.deep(b)?),
            NotEq => Value::Bool(self.deep(a)? != self.deep(b)?),
            And => Value::Bool(a.bool()? & b.bool()?),
            Or => Value::Bool(a.bool()? | b.bool()?),
            Less => Value::Bool(a.number()? < b.number()?),
            LessEq => Value::Bool(a.number()? <= b.number()?),
            Greater => Value::Bool(a.number()? > b.number()?),
            GreaterEq => Value::Bool(a.number()? >= b.number()?),
            Plus => Value::Number(a.integer()? as f64 + b.integer()? as f64),
            Minus => Value::Number(a.integer()? as f64 - b.integer()? as f64),
            Mul => Value::Number(a.integer()? as f64 * b.integer()? as f64),
            Div | Mod if b.integer()? == 0 => return Err(Unsupported.because("division by zero")),
            Div => Value::Number(a.integer()? as f64 / b.integer()? as f64),
            Mod => Value::Number((a.integer()? % b.integer()?) as f64),
        })
    }

    /// The variables of each turn of a `for`.
    pub fn turns(
        &self,
        at: At<'_>,
        key: Option<&str>,
        value: &str,
        collection: &Expression,
    ) -> Outcome<Vec<Map>> {
        let entry = |(key, value): (&String, &Value)| (key.as_str().into(), value.clone());
        let indices = (0..).map(|index| Value::Number(f64::from(index)));
        let pairs: Vec<_> = match self.shallow(self.eval(at, collection)?)? {
            Value::List(items) => indices.zip(items).collect(),
            other => other.map()?.iter().map(entry).collect(),
        };
        let turn = |(k, v)| {
            let key = key.map(|key| (key.to_owned(), k));
            key.into_iter().chain([(value.to_owned(), v)]).collect()
        };
        self.spend(pairs.len() * 256)?;
        Ok(pairs.into_iter().map(turn).collect())
    }

    fn comprehension(&self, at: At<'_>, spec: &ForExpr) -> Outcome<Value> {
        let (mut items, mut entries, intro) = (Vec::new(), Map::new(), &spec.intro);
        let key_variable = intro.key_var.as_ref().map(|name| name.as_str());
        for variables in self.turns(at, key_variable, &intro.value_var, &intro.collection_expr)? {
            let at = at.with(&variables);
            if let Some(condition) = &spec.cond
                && !self.eval(at, &condition.expr)?.bool()?
            {
                continue;
            }
            let value = self.element(at, &spec.value_expr)?;
            let Some(key) = &spec.key_expr else {
                items.push(value);
                continue;
            };
            let key = self.eval(at, key)?.string()?;
            if entries.insert(key, value).is_some() || spec.grouping {
                return Err(Unsupported.because("tgstate does not evaluate a `for` that groups"));
            }
        }
        Ok(match spec.key_expr {
            Some(_) => Value::Map(entries),
            None => Value::List(items),
        })
    }
}
