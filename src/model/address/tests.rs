use super::*;

fn row(conn_str: Option<&str>, schema: &str, workspace: &str) -> Address {
    let (schema, name) = (schema.into(), "states".into());
    Address::row(&ServerId::of(conn_str), &Table { schema, name }, workspace)
}

#[test]
fn every_part_tells_rows_apart_but_the_login() {
    let own = row(Some("postgres://u:pw@h:1/d"), "s", "w");
    for (conn_str, schema, workspace, is_same) in [
        (Some("host=h port=1 dbname=d user=v"), "s", "w", true),
        (Some("postgres://u:pw@g:1/d"), "s", "w", false),
        (Some("postgres://u:pw@h:2/d"), "s", "w", false),
        (Some("postgres://u:pw@h:1/e"), "s", "w", false),
        (Some("postgres://u:pw@h:1/d"), "t", "w", false),
        (Some("postgres://u:pw@h:1/d"), "s", "x", false),
        (None, "s", "w", false),
    ] {
        assert_eq!(
            row(conn_str, schema, workspace) == own,
            is_same,
            "{conn_str:?}"
        );
    }
}

#[test]
fn a_stored_address_reads_back_and_holds_no_secret() {
    let own = "postgres://u:SECRET@h/d?sslpassword=SECRET";
    let file = Address::encrypted("/root".as_ref(), "/root/a b.tfstate".as_ref());
    for address in [file, row(None, "s", "w"), row(Some(own), "s", "w")] {
        let text = serde_json::to_string(&address).unwrap();
        assert!(!text.contains("SECRET") && !text.contains("root"), "{text}");
        assert!(
            serde_json::from_str::<Address>(&text)
                .unwrap()
                .in_workspace("w")
                == address
        );
    }
}
