fn main() -> std::process::ExitCode {
    pillion::main()
}
