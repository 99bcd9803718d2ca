locals {
  tier0 = ["vault", "redis", "web-app"]
  name  = replace(path_relative_to_include(), "stacks/", "")
  dir   = "${get_repo_root()}/state/${path_relative_to_include()}"
}

remote_state {
  backend  = contains(local.tier0, local.name) ? "local" : "pg"
  generate = { path = "backend.tf", if_exists = "overwrite_terragrunt" }
  config = contains(local.tier0, local.name) ? {
    path          = "${local.dir}/terraform.tfstate"
    workspace_dir = "${local.dir}/terraform.tfstate.d"
    } : {
    conn_str    = get_env("PG_CONN_STR", "")
    schema_name = local.name
  }
}
