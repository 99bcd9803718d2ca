# Written by tgstate; commit it. It holds no secret.
version: 2
stacks:

  "app@path=env%2Fqa.tfstate":
    default:
      backend: local
      path: app/env/qa.tfstate
      lineage: "qa"
      serial: 3
