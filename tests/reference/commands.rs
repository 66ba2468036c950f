//! The commands and their flags, from clap's definitions.

use clap::{Arg, Command};

use crate::markdown::{code, code_list, heading, paragraph, sentence, table};

pub fn render() -> String {
    let mut root = warmpath::command().disable_help_subcommand(true);
    root.build();
    let commands = || {
        root.get_subcommands()
            .filter(|command| !command.is_hide_set())
    };
    let index = commands().map(|command| {
        let name = command.get_name();
        let about = command.get_about().map(ToString::to_string);
        [
            format!("[`warmpath {name}`](#warmpath-{name})"),
            sentence(name, &about.unwrap_or_default()),
        ]
    });
    heading(2, "All commands")
        + &table(["Command", "Purpose"], index)
        + &String::from_iter(commands().map(section))
}

fn section(command: &Command) -> String {
    let name = command.get_name();
    let about = command.get_long_about().or(command.get_about());
    let usage = command.clone().render_usage().to_string();
    let arguments = command
        .get_arguments()
        .filter(|argument| !argument.is_hide_set() && argument.get_id() != "help");
    heading(2, &code(format!("warmpath {name}")))
        + &paragraph(&sentence(name, &about.unwrap().to_string()))
        + &paragraph(&format!(
            "```text\n{}\n```",
            usage.trim_start_matches("Usage: ")
        ))
        + &table(["Argument", "Default", "Meaning"], arguments.map(row))
}

fn row(argument: &Arg) -> [String; 3] {
    let name = match argument.get_short() {
        Some(short) => code_list([format!("-{short}"), argument.to_string()]),
        None => code(argument),
    };
    let help = argument.get_long_help().or(argument.get_help());
    let help = help.map(ToString::to_string).unwrap_or_default();
    // A default that clap cannot know is written at the end of the help, in clap's own style.
    let (help, default) = match help.split_once(" [default: ") {
        Some((help, default)) => match default.trim_end_matches(']') {
            words if words.contains(' ') => (help, words.to_owned()),
            value => (help, code(value)),
        },
        None => (help.as_str(), default_of(argument)),
    };
    let mut meaning = sentence(&name, help);
    let choices = argument.get_possible_values();
    if argument.get_action().takes_values() && !choices.is_empty() {
        let choices = code_list(choices.iter().map(|choice| choice.get_name()));
        meaning += &format!(" The choices are {choices}.");
    }
    if let Some(variable) = argument.get_env() {
        meaning += &format!(" Can also be set in `{}`.", variable.display());
    }
    [name, default, meaning]
}

fn default_of(argument: &Arg) -> String {
    if argument.is_required_set() {
        "Required".into()
    } else if argument.get_action().takes_values() {
        code_list(
            argument
                .get_default_values()
                .iter()
                .map(|value| value.display()),
        )
    } else {
        String::new()
    }
}
