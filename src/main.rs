//! The `poll` command.

fn main() -> std::process::ExitCode {
    // A panic in any thread ends the process, so that a supervisor restarts it and recovery runs.
    let print_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print_panic(panic);
        std::process::abort();
    }));
    poll::cli::main()
}
