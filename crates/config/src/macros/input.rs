//! Reads text from files and commands, up to a size limit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, Stdio};

use kuntur_classad::words::split_arguments;

const MAX_INPUT_BYTES: u64 = 256 << 20;

/// Returns the contents of the file at `path`, decoded as by [`read_text`].
pub fn read_file(path: &Path) -> Result<String, String> {
    File::open(path).and_then(read_text).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

/// Runs `command` in `directory` and returns its stdout. No shell is used: whitespace separates arguments and single
/// quotes group them.
pub fn read_command_output(command: &str, directory: &Path) -> Result<String, String> {
    let words = split_arguments(command).map_err(|error| error.to_string())?;
    let (program, arguments) = words.split_first().ok_or("the command is empty")?;
    let program = if program.contains('/') { directory.join(program) } else { program.into() };
    capture_stdout(Command::new(program).args(arguments).current_dir(directory))
        .map_err(|error| format!("the command `{command}` failed: {error}"))
}

fn capture_stdout(command: &mut Command) -> io::Result<String> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let text = read_text(child.stdout.take().expect("stdout is piped"));
    if text.is_err() {
        child.kill()?;
    }
    let status = child.wait()?;
    text.and_then(|text| if status.success() { Ok(text) } else { Err(io::Error::other(status.to_string())) })
}

/// Reads `source` as UTF-8. An invalid sequence becomes a NUL character, which parsers reject outside comments.
pub fn read_text(source: impl Read) -> io::Result<String> {
    let mut source = source.take(MAX_INPUT_BYTES + 1);
    let mut bytes = Vec::new();
    source.read_to_end(&mut bytes)?;
    if source.limit() == 0 {
        return Err(io::Error::other(format!("its size exceeds the limit of {} MiB", MAX_INPUT_BYTES >> 20)));
    }
    Ok(String::from_utf8(bytes).unwrap_or_else(|error| {
        let chunks = error.as_bytes().utf8_chunks();
        chunks.flat_map(|chunk| [chunk.valid(), if chunk.invalid().is_empty() { "" } else { "\0" }]).collect()
    }))
}
