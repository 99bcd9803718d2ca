//! String templates, with their `if` and `for` directives and `~` markers.

use hcl_edit::template::{Directive, Element, Template};

use super::eval::{At, Evaluator};
use super::{Outcome, Value};

/// Whether to strip white space at the start and at the end.
type Edges = (bool, bool);

/// In a heredoc or a file, `by_line`, a marker strips within one line.
pub(super) fn template(
    ev: &Evaluator<'_>,
    at: At<'_>,
    template: &Template,
    by_line: bool,
) -> Outcome<Value> {
    if let Some(Element::Interpolation(only)) = template.as_single_element() {
        return ev.eval(at, &only.expr);
    }
    let mut text = String::new();
    render(ev, at, template, (false, false), by_line, &mut text)?;
    Ok(Value::String(text))
}

fn render(
    ev: &Evaluator<'_>,
    at: At<'_>,
    template: &Template,
    edges: Edges,
    by_line: bool,
    out: &mut String,
) -> Outcome<()> {
    for (index, element) in template.iter().enumerate() {
        match element {
            Element::Literal(literal) => {
                let previous = index.checked_sub(1).and_then(|i| template.get(i));
                let start = previous.map_or(edges.0, |e| markers(e).1);
                let end = template
                    .get(index + 1)
                    .map_or(edges.1, |next| markers(next).0);
                ev.spend(literal.len())?;
                out.push_str(strip(literal, (start, end), by_line));
            }
            Element::Interpolation(interpolation) => {
                out.push_str(&ev.eval(at, &interpolation.expr)?.string()?)
            }
            Element::Directive(directive) => expand(ev, at, directive, by_line, out)?,
        }
    }
    Ok(())
}

fn expand(
    ev: &Evaluator<'_>,
    at: At<'_>,
    directive: &Directive,
    by_line: bool,
    out: &mut String,
) -> Outcome<()> {
    match directive {
        Directive::If(choice) => {
            let (then, otherwise) = (&choice.if_expr, choice.else_expr.as_ref());
            let end = choice.endif_expr.strip;
            let holds = ev.eval(at, &then.cond_expr)?.bool()?;
            let (body, opening, closing) = match (holds, otherwise) {
                (true, Some(otherwise)) => (&then.template, then.strip, otherwise.strip),
                (true, None) => (&then.template, then.strip, end),
                (false, Some(otherwise)) => (&otherwise.template, otherwise.strip, end),
                (false, None) => return Ok(()),
            };
            let edges = (opening.strip_end(), closing.strip_start());
            render(ev, at, body, edges, by_line, out)
        }
        Directive::For(repeat) => {
            let (spec, end) = (&repeat.for_expr, repeat.endfor_expr.strip);
            let key = spec.key_var.as_ref().map(|name| name.as_str());
            let edges = (spec.strip.strip_end(), end.strip_start());
            for variables in ev.turns(at, key, &spec.value_var, &spec.collection_expr)? {
                render(ev, at.with(&variables), &spec.template, edges, by_line, out)?;
            }
            Ok(())
        }
    }
}

/// Whether an element strips the text before it, and the text after it.
fn markers(element: &Element) -> Edges {
    let (first, last) = match element {
        Element::Literal(_) => return (false, false),
        Element::Interpolation(interpolation) => (interpolation.strip, interpolation.strip),
        Element::Directive(directive) => match &**directive {
            Directive::If(choice) => (choice.if_expr.strip, choice.endif_expr.strip),
            Directive::For(repeat) => (repeat.for_expr.strip, repeat.endfor_expr.strip),
        },
    };
    (first.strip_start(), last.strip_end())
}

fn strip(mut text: &str, (start, end): Edges, by_line: bool) -> &str {
    if start {
        let mut lines = text.split_inclusive(|c| by_line && c == '\n');
        let reach = lines.next().unwrap_or_default();
        text = &text[reach.len() - reach.trim_start().len()..];
    }
    if end {
        let mut lines = text.split_inclusive(|c| by_line && c == '\n');
        let reach = lines.next_back().unwrap_or_default();
        text = &text[..text.len() - (reach.len() - reach.trim_end().len())];
    }
    text
}
