fn main() -> std::process::ExitCode {
    tgstate::main()
}
