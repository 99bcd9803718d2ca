resource "terraform_data" "service" {
  input = { name = "redis", big = 9007199254740993, third = 1 / 3, markup = "<&>" }
}

output "name" {
  value = terraform_data.service.output.name
}
