# Written by tgstate; commit it. It holds no secret.
version: 2
stacks:

  stacks/one:
    default:
      backend: pg
      server: "postgres://fixture@127.0.0.1:5432/fixture?sslmode=disable"
      schema: one
      table: states
      lineage: "one"
      serial: 5

  stacks/zero:
    default:
      backend: local
      path: state/stacks/zero/terraform.tfstate
      lineage: "zero"
      serial: 2
