//! Logins, credentials, TLS and privileges, and what `doctor` says of them.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SigningKey,
};
use serde_json::json;

use crate::documentation::block;
use crate::support::*;

/// A migrated Tier 1 stack `a`, by Vault's static credentials, and a policy `$NAME` that may read them.
fn migrated() -> World {
    let world = World::new(&[], &["a"])
        .database()
        .vault()
        .vault_credentials(POSTGRES.port, "");
    world.put("a", 1, "a");
    world.sh("tgstate migrate; echo \"path \\\"db-$NAME/*\\\" { capabilities = [\\\"read\\\"] }\" | vault policy write $NAME -");
    world
}

#[test]
fn each_login_method_and_the_token_helper() {
    let world = migrated();
    let key = KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
    let claims = json!({
        "iss": "kubernetes/serviceaccount", "sub": "system:serviceaccount:ci:runner", "aud": ["vault"], "nbf": 1, "exp": 4_000_000_000u64,
        "kubernetes.io": {"namespace": "ci", "serviceaccount": {"name": "runner", "uid": "1"}},
    });
    let signed = [json!({"alg": "RS256", "typ": "JWT"}), claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
        .join(".");
    let jwt = format!(
        "{signed}.{}",
        URL_SAFE_NO_PAD.encode(key.sign(signed.as_bytes()).unwrap())
    );
    let review = json!({"status": {"authenticated": true, "audiences": ["vault"], "user": {"username": "system:serviceaccount:ci:runner", "uid": "1"}}});
    let kubernetes = http_mock(move |_| format!("201 Created\r\n\r\n{review}"));
    world.write("../home/public.pem", key.public_key_pem());
    world.write(
        "../home/ca.pem",
        CertificateParams::default()
            .self_signed(&key)
            .unwrap()
            .pem(),
    );
    world.write("../home/jwt", &jwt);
    world.sh(&format!("cd; for method in approle jwt kubernetes; do vault auth enable -path=$method-$NAME $method; done
        vault write auth/approle-$NAME/role/ci token_policies=$NAME
        vault write auth/jwt-$NAME/config jwt_validation_pubkeys=@public.pem
        vault write auth/jwt-$NAME/role/ci role_type=jwt user_claim=sub bound_audiences=vault token_policies=$NAME
        vault write auth/kubernetes-$NAME/config kubernetes_host=http://127.0.0.1:{kubernetes} disable_local_ca_jwt=true kubernetes_ca_cert=@ca.pem
        vault write auth/kubernetes-$NAME/role/ci bound_service_account_names=runner bound_service_account_namespaces=ci audience=vault token_policies=$NAME"));
    let job = world
        .with(
            "VAULT_ROLE_ID",
            world.sh("vault read -field=role_id auth/approle-$NAME/role/ci/role-id"),
        )
        .with(
            "VAULT_SECRET_ID",
            world.sh("vault write -f -field=secret_id auth/approle-$NAME/role/ci/secret-id"),
        )
        .with("VAULT_JWT", &jwt);
    let settings = world.read(".tgstate.yaml");
    for (method, more) in [
        ("kubernetes", ", jwt_file: ../home/jwt"),
        ("jwt", ""),
        ("approle", ""),
    ] {
        world.write(
            ".tgstate.yaml",
            format!(
                "{settings}vault:\n  login: {{ method: {method}, role: ci, mount: {method}-{}{more} }}\n",
                world.name
            ),
        );
        job.without("VAULT_TOKEN")
            .sh("tgstate doctor; tgstate run -- vault token lookup");
        job.with("VAULT_TOKEN", "expired").sh("tgstate verify");
    }
    job.without("VAULT_TOKEN")
        .with("VAULT_SECRET_ID", "wrong")
        .expect(1, "tgstate verify", &["refused the login at auth/approle"]);

    world.write(".tgstate.yaml", settings);
    world.write("../home/helper", "#!/bin/sh\ntest $1 = get && echo root\n");
    world.without("VAULT_TOKEN").sh(
        "chmod +x ~/helper; echo \"token_helper = \\\"$HOME/helper\\\"\" >~/.vault; tgstate verify",
    );
    let powerless = world.with(
        "VAULT_TOKEN",
        world.sh("vault token create -policy=default -field=token"),
    );
    powerless.expect(
        1,
        "tgstate verify",
        &[
            "database credentials",
            "denied",
            "static-creds/tf",
            "capabilities = [\"read\"]",
        ],
    );
    world
        .with("VAULT_TOKEN", "two\nlines")
        .expect(1, "tgstate verify", &["VAULT_TOKEN holds"]);
    world
        .with("VAULT_ADDR", "not a url")
        .expect(1, "tgstate verify", &["Vault address"]);
}

#[test]
fn vault_requests_carry_the_namespace_retry_and_never_follow_to_plain_http() {
    let world = migrated();
    let (elsewhere, requests) = relay(VAULT.port, Default::default(), |_| After::GoOn);
    let redirecting = http_mock(move |_| {
        format!("307 Temporary Redirect\r\nLocation: http://127.0.0.1:{elsewhere}/v1/x\r\n\r\n")
    });
    world
        .with("VAULT_ADDR", format!("http://127.0.0.1:{redirecting}"))
        .expect(1, "tgstate verify", &["plain HTTP"]);
    assert_eq!(requests.load(std::sync::atomic::Ordering::Relaxed), 0);

    let (sender, seen) = std::sync::mpsc::channel();
    let failing = http_mock(move |request| {
        sender
            .send(request.to_lowercase())
            .map(|()| "500 Oops\r\n\r\n{\"errors\":[\"oops\"]}".into())
            .unwrap()
    });
    world
        .with("VAULT_AGENT_ADDR", format!("http://127.0.0.1:{failing}"))
        .with("VAULT_NAMESPACE", "team")
        .expect(1, "tgstate verify", &["500"]);
    assert_eq!(
        seen.try_iter()
            .filter(|request| request.contains("x-vault-namespace: team"))
            .count(),
        3
    );
}

#[test]
fn a_rotated_password_is_fetched_again_and_kv_secrets_serve() {
    let world = migrated();
    let (rotator, once) = (world.clone(), std::sync::Once::new());
    let (port, _) = relay(POSTGRES.port, Default::default(), move |_| {
        once.call_once(|| drop(rotator.sh("vault write -f db-$NAME/rotate-role/tf")));
        After::GoOn
    });
    world.sh(&format!(
        "sed -i s/{}/{port}/ .tgstate.yaml; tgstate verify",
        POSTGRES.port
    ));
    world.sh("vault secrets enable -path=kv-$NAME -version=1 kv; password=$(vault read -field=password db-$NAME/static-creds/tf)
        for path in secret/$NAME/db kv-$NAME/db; do
          vault kv put $path username=$NAME password=$password
          sed -i \"s,vault_credentials:.*,vault_credentials: $path,\" .tgstate.yaml; tgstate verify
        done");
}

#[test]
fn dynamic_logins_share_an_owner_and_outlive_a_short_lease() {
    let world = World::new(&[], &["a"])
        .database()
        .vault()
        .vault_credentials(POSTGRES.port, "");
    world.sh("vault write db-$NAME/roles/short db_name=db default_ttl=4s max_ttl=1h \
          creation_statements=\"CREATE ROLE \\\"{{name}}\\\" LOGIN PASSWORD '{{password}}' VALID UNTIL '{{expiration}}' IN ROLE $NAME\"
        echo \"path \\\"db-$NAME/*\\\" { capabilities = [\\\"read\\\"] }\" | vault policy write $NAME -
        sed -i s,static-creds/tf,creds/short, .tgstate.yaml; echo \"  owner: $NAME\" >>.tgstate.yaml");
    world.put("a", 1, "a");
    world.sh("tgstate migrate");
    world.apply("a", "ab");
    assert_eq!(
        world.sql("SELECT tableowner FROM pg_tables WHERE schemaname = 'a'"),
        world.name
    );
    let late = "sh -c 'sleep 7; vault token lookup >/dev/null && psql -At \"${PG_CONN_STR%%\\?*}\" -c \"SELECT count(*) FROM a.states\"'";
    assert_eq!(
        world
            .sh(&format!("VAULT_TOKEN=$(vault token create -policy=$NAME -ttl=4s -field=token) tgstate run -- {late}")),
        "1"
    );
}

/// Writes `ca`, `other-ca`, `server` and `client` certificates and keys to `~/tls`.
fn certificates(world: &World) {
    let params = |name: &str, hosts: &[&str]| {
        let mut params = CertificateParams::new(
            hosts
                .iter()
                .map(|host| host.to_string())
                .collect::<Vec<_>>(),
        )
        .unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = if name.ends_with("ca") {
            IsCa::Ca(BasicConstraints::Unconstrained)
        } else {
            IsCa::NoCa
        };
        params
    };
    let [ca, other] = ["ca", "other-ca"].map(|name| {
        CertifiedIssuer::self_signed(params(name, &[]), KeyPair::generate().unwrap()).unwrap()
    });
    world.write("../home/tls/ca.pem", ca.pem());
    world.write("../home/tls/other-ca.pem", other.pem());
    for (file, name, hosts) in [
        ("server", "server", &["127.0.0.1"][..]),
        ("client", "certified", &[]),
    ] {
        let key = KeyPair::generate().unwrap();
        world.write(
            &format!("../home/tls/{file}.pem"),
            params(name, hosts).signed_by(&key, &ca).unwrap().pem(),
        );
        world.write(&format!("../home/tls/{file}.key"), key.serialize_pem());
    }
    world.sh("chmod 600 ~/tls/*.key");
}

#[test]
fn postgres_tls_and_every_form_of_connection_string() {
    let world = World::new(&[], &["a"]);
    certificates(&world);
    let settings = [
        "ssl=on",
        "ssl_cert_file=../server.pem",
        "ssl_key_file=../server.key",
        "ssl_ca_file=../ca.pem",
        "fsync=off",
    ];
    let server = Server::start(
        "postgres",
        &settings.map(|setting| ["-c", setting]).concat(),
        Some(&world.home.join("tls")),
    );
    let (world, port) = (world.database_on(&server), server.port);
    world.put("a", 1, "a");
    world.sh("tgstate migrate");
    world.sql(&format!(
        "CREATE ROLE certified LOGIN IN ROLE {0}; CREATE ROLE odd LOGIN PASSWORD 'p@s:s/w ''d' IN ROLE {0}",
        world.name
    ));
    let (tls, name) = (world.home.join("tls").display().to_string(), &world.name);
    let url = |host: &str, query: &str| {
        format!(
            "postgresql://{name}@{host}:{port}/{name}?{}",
            query.replace('~', &tls)
        )
    };
    for (conn_str, failure) in [
        (url("127.0.0.1", ""), ""),
        (
            url("127.0.0.1", "sslmode=verify-full&sslrootcert=~/ca.pem"),
            "",
        ),
        (
            url("localhost", "sslmode=verify-ca&sslrootcert=~/ca.pem"),
            "",
        ),
        (
            url("localhost", "sslmode=verify-full&sslrootcert=~/ca.pem"),
            "not valid for name",
        ),
        (
            url(
                "127.0.0.1",
                "sslmode=verify-full&sslrootcert=~/other-ca.pem",
            ),
            "UnknownIssuer",
        ),
        (
            url("127.0.0.1", "sslmode=require&sslrootcert=~/other-ca.pem"),
            "UnknownIssuer",
        ),
        (url("127.0.0.1", "sslmode=verify-full"), "UnknownIssuer"),
        (
            url("127.0.0.1", "sslrootcert=~/absent.pem"),
            "does not exist",
        ),
        (url("127.0.0.1", "sslmode=prefer"), "silently"),
        (
            url(
                "127.0.0.1",
                "user=certified&sslcert=~/client.pem&sslkey=~/client.key",
            ),
            "",
        ),
        (url("127.0.0.1", "user=certified"), "certificate"),
        (
            url("127.0.0.1", "work_mem=8MB&options=-c%20search_path%3Dx"),
            "",
        ),
        (
            format!("postgres://odd:p%40s%3As%2Fw%20'd@127.0.0.1:{port}/{name}"),
            "",
        ),
        (
            format!("host=127.0.0.1 port = {port} dbname={name} user=odd password='p@s:s/w \\'d'"),
            "",
        ),
        (
            format!(
                "host={} port={port} dbname={name} user={name}",
                server.dir.display()
            ),
            "",
        ),
        (
            format!("postgres://{name}@127.0.0.1:{}/{name}", POSTGRES.port),
            "does not offer TLS",
        ),
    ] {
        world.with("PG_CONN_STR", &conn_str).expect(
            i32::from(!failure.is_empty()),
            "tgstate verify",
            &[failure],
        );
    }
    let variables = world
        .without("PG_CONN_STR")
        .without("PGPASSWORD")
        .with("PGHOST", "127.0.0.1")
        .with("PGPORT", port)
        .with("PGDATABASE", name)
        .with("PGUSER", "odd");
    variables.expect(1, "tgstate verify", &["wants a password"]);
    world.write(
        "../home/.pgpass",
        "other:*:*:*:wrong\n127.0.0.1:*:*:odd:p@s\\:s/w 'd\n",
    );
    variables.sh("chmod 600 ~/.pgpass; tgstate verify");
    world.write(
        ".tgstate.yaml",
        format!("postgres:\n  url: postgres://127.0.0.1:{port}/{name}\n"),
    );
    variables
        .with("PGSSLMODE", "disable")
        .expect(1, "tgstate verify", &["UnknownIssuer"]);
    variables
        .with("PGSSLROOTCERT", format!("{tls}/ca.pem"))
        .apply("a", "ab");
}

#[test]
fn vault_tls_with_a_wrong_and_a_right_certificate() {
    let (world, port) = (World::new(&["a"], &[]), free_port());
    certificates(&world);
    let listener = format!(
        "listener \"tcp\" {{\n address = \"127.0.0.1:{port}\"\n tls_cert_file = \"server.pem\"\n tls_key_file = \"server.key\"\n tls_client_ca_file = \"ca.pem\"\n tls_require_and_verify_client_cert = true\n}}\n"
    );
    world.write("../home/tls/config.hcl", listener);
    let server = Server::start(
        "vault",
        &["-config=config.hcl"],
        Some(&world.home.join("tls")),
    );
    world.write(".tgstate.yaml", "vault:\n  lock: secret/{name}\n");
    let world = world
        .vault_on(&server)
        .with("VAULT_ADDR", format!("https://127.0.0.1:{port}"));
    let client = "VAULT_CLIENT_CERT=~/tls/client.pem VAULT_CLIENT_KEY=~/tls/client.key";
    for (code, variables) in [
        (0, "VAULT_CACERT=~/tls/ca.pem"),
        (0, "VAULT_CAPATH=~/tls"),
        (0, "VAULT_SKIP_VERIFY=true"),
        (1, "VAULT_CACERT=~/tls/other-ca.pem"),
        (1, "VAULT_SKIP_VERIFY= "),
        (1, "VAULT_SKIP_VERIFY=no"),
        (1, "VAULT_CACERT=~/tls/ca.pem VAULT_TLS_SERVER_NAME=other"),
    ] {
        world.expect(
            code,
            &format!("{client} {variables} tgstate run -- true"),
            &[if code == 0 { "" } else { "TLS to Vault" }],
        );
    }
    world.expect(
        1,
        "VAULT_CACERT=~/tls/ca.pem tgstate doctor",
        &["vault seal"],
    );
}

#[test]
fn a_replica_and_a_latin1_database_are_refused() {
    let world = World::new(&[], &["a"]);
    let primary = Server::start("postgres", &["-c", "fsync=off"], None);
    let world = world.database_on(&primary);
    world.put("a", 1, "a");
    world.sh(&format!("pg_basebackup -d \"$ADMIN\" -R -N -c fast -D ~/replica/data; psql \"$ADMIN\" -c \"CREATE DATABASE latin OWNER {} ENCODING LATIN1 TEMPLATE template0\"", world.name));
    let replica = Server::start("postgres", &[], Some(&world.home.join("replica")));
    world
        .via(replica.port)
        .refuses(1, "tgstate migrate", &["replica"]);
    world
        .with(
            "PG_CONN_STR",
            world.env["PG_CONN_STR"].clone() + "&dbname=latin",
        )
        .refuses(1, "tgstate migrate", &["LATIN1"]);
}

#[test]
fn the_least_policy_and_grants_of_the_docs_suffice() {
    let vault = Server::start("vault", &[], None);
    let world = World::new(&["zero"], &["redis"])
        .database()
        .vault_on(&vault);
    let (admin, port) = (&world.env["ADMIN"], POSTGRES.port);
    world.sql(
        "CREATE ROLE terraform LOGIN; CREATE ROLE limited LOGIN PASSWORD 'x' CONNECTION LIMIT 1",
    );
    world.write("../policy.hcl", block("guide.md", "Least Vault policy", 0));
    world.sh(&format!(
        "vault secrets enable transit; vault secrets enable database; vault policy write tgstate ../policy.hcl
        vault write database/config/db plugin_name=postgresql-database-plugin allowed_roles='*' connection_url='{admin}'
        vault write database/static-roles/terraform db_name=db username=terraform rotation_period=24h"
    ));
    world.write(".tgstate.yaml", format!(
        "postgres:\n  url: postgres://127.0.0.1:{port}/{}?sslmode=disable\n  vault_credentials: database/static-creds/terraform\n\
         vault:\n  transit_key: transit/keys/sops-state-{{name}}\n  lock: secret/locks/{{name}}\n", world.name));
    let user = world
        .keyless()
        .without("PG_CONN_STR")
        .without("PGPASSWORD")
        .with(
            "VAULT_TOKEN",
            world.sh("vault token create -policy=tgstate -field=token"),
        );
    user.expect(
        1,
        "tgstate doctor",
        &[
            "GRANT CREATE ON DATABASE",
            "GRANT CREATE ON SCHEMA public TO terraform;",
        ],
    );
    world.sql(
        &block("guide.md", "Least database grants", 0).replace("terraform_state", &world.name),
    );
    world.put("redis", 1, "a");
    user.sh("tgstate doctor; tgstate migrate; tgstate history --enable");
    for stack in ["zero", "redis"] {
        user.apply(stack, "ab");
    }
    user.sh("tgstate verify; tgstate bootstrap; tgstate backup --to ../backup");

    // Row privileges alone, on tables that an administrator has made.
    world.sh("rm -r .tgstate.yaml .tgstate.ledger.yaml stacks/redis/.terragrunt-cache; sed -i 's/schema_name = .*/&\\n skip_schema_creation = true\\n skip_table_creation = true\\n skip_index_creation = true/' root.hcl");
    world.sql("DROP SCHEMA redis CASCADE");
    let limited = world.with(
        "PG_CONN_STR",
        world.env["PG_CONN_STR"].clone() + "&user=limited&password=x",
    );
    world.put("redis", 1, "a");
    limited.refuses(1, "tgstate migrate redis", &["skip_table_creation"]);
    limited.expect(
        1,
        "tgstate doctor redis",
        &[
            "CREATE TABLE IF NOT EXISTS \"redis\"",
            "GRANT SELECT, INSERT, UPDATE",
        ],
    );
    world.sql(&block("guide.md", "Least database grants", 1).replace("TO terraform", "TO limited"));
    limited.sh("tgstate doctor redis; tgstate migrate redis");
    world.put("redis", 2, "ab");
    limited.expect(0, "tgstate migrate redis", &["kept in this clone only"]);
    world.write("../old", state("redis", 1, "a"));
    limited.expect(
        3,
        "tgstate restore redis --from ../old --accept behind",
        &["may not retire or override"],
    );
    world.sql("ALTER ROLE limited CONNECTION LIMIT -1");
    limited.apply("redis", "abc");
}
