# Written by tgstate; commit it. It holds no secret.
version: 1
stacks:

  stacks/one:
    default:
      backend: pg
      schema: one
      table: states
      lineage: "M"
      serial: 5

  stacks/zero:
    default:
      backend: local
      path: state/stacks/zero/terraform.tfstate
      lineage: "L"
      serial: 1
