// dapple-run: executes a command in an environment in which DAT programs run on Dapple.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <format>
#include <optional>
#include <print>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "config/paths.h"
#include "tools/run/environment.h"
#include "tools/run/new_key.h"
#include "tools/run/print_environment.h"
#include "tools/run/settings.h"

namespace dapple::run {
namespace {

using tool::UsageError;

constexpr std::string_view usage =
    "Usage: dapple-run [--require] [KEY=VALUE...] COMMAND [ARGUMENT...]\n"
    "       dapple-run [--require] [KEY=VALUE...] --print-env[=sh|module]\n"
    "       dapple-run --new-key PATH\n"
    "Runs a DAT 2.0 or 1.2 program, or an MPI launcher, on Dapple. It needs no dat.conf, and\n"
    "opens any adapter name. KEY is an option such as log or devices; dapple-info --options\n"
    "lists them.\n"
    "\n"
    "  --require                fail the job where its MPI would use another network transport\n"
    "  --print-env[=sh|module]  print the environment, for a shell or a Tcl module file\n"
    "  --new-key PATH           create a job key, for the option key_file\n"
    "  -h, --help               print this text\n"
    "  --version                print the version\n";

/// The last two are those of a shell.
enum ExitStatus { failed = 1, bad_usage = 2, cannot_run = 126, not_found = 127 };

int print_error(ExitStatus status, std::string_view text) {
  std::println(stderr, "dapple-run: {}", log::escape_control_characters(text));
  return status;
}

int print_output(std::string_view text) {
  std::fwrite(text.data(), 1, text.size(), stdout);
  return std::fflush(stdout) == 0 && std::ferror(stdout) == 0
             ? 0
             : print_error(failed, "cannot write the output");
}

/// `given_names` are the variables from the command line, which the caller's shell does not have.
int print_environment(std::string_view syntax, std::vector<Variable> variables,
                      const std::vector<std::string>& given_names) {
  if (syntax != "sh" && syntax != "module") throw UsageError{"--print-env takes sh or module"};
  for (const std::string& name : given_names) {
    if (!std::ranges::contains(variables, name, &Variable::name)) {
      variables.push_back({name, get_variable(name)});
    }
  }
  return print_output(syntax == "sh" ? format_shell_commands(variables)
                                     : format_module_commands(variables));
}

int create_key(const char* path, const char* next_word) {
  if (path == nullptr || *path == '\0' || next_word != nullptr) {
    throw UsageError{"--new-key takes one path, and no command"};
  }
  write_new_key(expand_path(path));
  return 0;
}

bool is_missing_from_path(std::string_view name) {
  const std::string path = get_variable("PATH");
  return !name.contains('/') && std::ranges::none_of(split_words(path, ":"), [&](auto directory) {
    return access(std::format("{}/{}", directory, name).c_str(), F_OK) == 0;
  });
}

/// Returns only if the command cannot start. Otherwise the command has this process's id, and so
/// its own exit status and signals.
int execute_command(char** command, const std::vector<Variable>& variables) {
  for (const Variable& variable : variables) {
    setenv(variable.name.c_str(), variable.value.c_str(), 1);
  }
  execvp(command[0], command);
  // execvp also returns EACCES for a missing command, if a directory in PATH cannot be searched.
  const int error = errno != EACCES ? errno : is_missing_from_path(command[0]) ? ENOENT : EACCES;
  const auto hint = error == ENOENT ? describe_non_ascii_character(command[0]) : std::nullopt;
  return print_error(error == ENOENT ? not_found : cannot_run,
                     std::format("cannot run \"{}\": {}{}", command[0], get_errno_text(error),
                                 hint ? "; it contains " + *hint : ""));
}

/// It does not use tool::CommandLine, because the first word that is neither a flag nor a setting
/// starts the command, and flags after it are the command's.
int run_command_line(char** words) {
  std::optional<std::string_view> print_syntax;
  std::vector<std::string> given_names;
  bool is_dapple_required = false;
  for (; *words != nullptr; ++words) {
    const std::string_view word = *words;
    const std::string_view value = word.substr(word.find('=') + 1);
    if (word == "-h" || word == "--help") return print_output(usage);
    if (word == "--version") return print_output("dapple-run (Dapple) " PACKAGE_VERSION "\n");
    if (word == "--new-key") return create_key(words[1], words[1] != nullptr ? words[2] : nullptr);
    if (word.starts_with("--new-key=")) return create_key(std::string{value}.c_str(), words[1]);
    if (word == "--") {
      ++words;
      break;
    }
    if (word == "--require") {
      is_dapple_required = true;
    } else if (word == "--print-env") {
      print_syntax = "sh";
    } else if (word.starts_with("--print-env=")) {
      print_syntax = value;
    } else if (word.starts_with("--settings=")) {
      apply_packed_settings(value);
    } else if (word.starts_with('-')) {
      tool::fail<UsageError>("unknown flag \"{:.80}\"; see --help", word);
    } else if (is_setting(word)) {
      given_names.push_back(apply_setting(word));
    } else {
      break;
    }
  }
  check_settings();
  make_path_settings_absolute();
  if (print_syntax && *words != nullptr) throw UsageError{"--print-env takes no command"};
  if (!print_syntax && *words == nullptr) throw UsageError{"give a command to run; see --help"};
  const std::vector<Variable> variables = get_job_environment(is_dapple_required);
  if (print_syntax) return print_environment(*print_syntax, variables, given_names);
  check_key_file();
  return execute_command(words, variables);
}

}  // namespace
}  // namespace dapple::run

int main(int argc, char** argv) try {
  return dapple::run::run_command_line(argv + std::min(argc, 1));
} catch (const dapple::tool::UsageError& error) {
  return dapple::run::print_error(dapple::run::bad_usage, error.what());
} catch (const std::exception& error) {
  return dapple::run::print_error(dapple::run::failed, error.what());
}
