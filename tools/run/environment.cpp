#include "tools/run/environment.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <format>

#include "base/strings.h"
#include "config/option_table.h"
#include "dat_compat/registry/adapters.h"
#include "dat_compat/registry/stacks.h"
#include "tools/run/installation.h"
#include "tools/run/settings.h"

namespace dapple::run {
namespace {

namespace fs = std::filesystem;

bool is_set(const std::string& name) { return std::getenv(name.c_str()) != nullptr; }

/// Whether the text passes unchanged through a shell, and through Open MPI's word splitting.
bool is_plain_word(std::string_view text) {
  constexpr std::string_view plain = "abcdefghijklmnopqrstuvwxyz0123456789_-+./@,";
  return to_lower_case(text).find_first_not_of(plain) == std::string::npos;
}

/// Dapple's directories come first, or another libdat on the user's path would take precedence.
Variable prepend_library_path(const std::string& items) {
  std::string value = get_variable("LD_LIBRARY_PATH");
  if (!(value + ':').starts_with(items + ':')) value = value.empty() ? items : items + ':' + value;
  return {"LD_LIBRARY_PATH", value, items};
}

/// The user's libraries stay first, so that a profiler or sanitizer still interposes. The stubs of
/// an outer dapple-run are removed, since its path may not be valid here.
Variable append_preload(const std::string& items) {
  const std::string previous = get_variable("LD_PRELOAD");
  std::vector<std::string_view> libraries = split_words(previous, ": ");
  std::erase_if(libraries, [](auto library) { return library.contains("libdapple-preload-"); });
  libraries.push_back(items);
  return {"LD_PRELOAD", join(libraries, ":"), items};
}

/// LD_PRELOAD takes precedence over an RPATH, and survives a wrapper that resets LD_LIBRARY_PATH.
/// LD_LIBRARY_PATH survives one that resets LD_PRELOAD. dat_compat/preload/build.am has the layout.
std::vector<Variable> get_loader_variables() {
  const std::string directory = get_library_directory() / "dapple";
  if (const size_t index = directory.find_first_of(":;$"); index != std::string::npos) {
    tool::fail("the loader cannot take the '{}' in {}; move Dapple to another directory",
               directory[index], directory);
  }
#ifdef __x86_64__
  constexpr std::string_view own_platform = "/x86_64", any_platform = "/$PLATFORM";
#else
  constexpr std::string_view own_platform, any_platform;
#endif
  constexpr std::array stubs{"libdapple-preload-before-libasan.so", "libdapple-preload-dat2.so"};
  std::vector<std::string> files{directory + "/dat1/libdat.so.1", directory + "/dat2/libdat2.so.2"};
  for (const char* stub : stubs) {
    files.push_back(std::format("{}/preload{}/{}", directory, own_platform, stub));
  }
  for (const std::string& file : files) {
    if (!fs::exists(file)) tool::fail("{} is missing; unpack or install Dapple again", file);
  }

  const std::string stub_directory = std::format("{}/preload{}", directory, any_platform);
  std::string search_path = std::format("{0}/dat2:{0}/dat1", directory);
  std::string preload = std::format("{0}/{1}:{0}/{2}", stub_directory, stubs[0], stubs[1]);
  // LD_PRELOAD splits at spaces, so the loader must then search for the stubs.
  if (directory.contains(' ')) {
    search_path += ':' + stub_directory;
    preload = join(stubs, ":");
  }
  return {prepend_library_path(search_path),
          append_preload(preload),
          {std::string{run_marker_variable}, directory, {}, {}, true}};
}

/// The name of the registry's first Dapple entry. The alias stands in if there is none, since
/// another host may have one, or if the name would not survive MVAPICH2's buffer or a command line.
std::string get_default_adapter() {
  constexpr size_t max_name_length = 31;
  const std::vector<std::string> names = Adapters::read().get_entry_names();
  const bool is_usable =
      !names.empty() && names[0].size() <= max_name_length && is_plain_word(names[0]);
  return is_usable ? names[0] : std::string{default_adapter_alias};
}

/// Whether the user's value selects only transports that `allowed` lists.
bool is_subset(std::string_view value, std::string_view allowed) {
  const auto words = split_words(value, ",:");
  const auto allowed_words = split_words(allowed, ",:");
  return !words.empty() && std::ranges::all_of(words, [&](std::string_view word) {
    return std::ranges::contains(allowed_words, word);
  });
}

void add_stack_settings(std::vector<Variable>& variables, bool is_dapple_required) {
  const std::string adapter = get_default_adapter();
  for (const Stack* stack : all_stacks) {
    for (const StackSetting& setting : stack->settings) {
      const std::string name{setting.variable};
      Variable variable{
          name, setting.value == adapter_placeholder ? adapter : std::string{setting.value}};
      const bool is_default =
          setting.scope == StackSetting::Scope::always ||
          (setting.scope == StackSetting::Scope::without_rdma && !has_rdma_device());
      if (is_default && !setting.has_conflict()) {
        if (is_set(name)) variable.value = get_variable(name);
        for (const std::string_view conflict : setting.conflicts) {
          if (!conflict.empty() && conflict != name) variable.conflicts.emplace_back(conflict);
        }
        variables.push_back(variable);
      } else if (setting.scope == StackSetting::Scope::required && is_dapple_required) {
        if (is_subset(get_variable(name), setting.value)) variable.value = get_variable(name);
        variable.overrides_user = true;
        std::erase_if(variables, [&](const Variable& other) { return other.name == name; });
        variables.push_back(variable);
      }
    }
  }
}

/// Open MPI passes only its own variables to other hosts, so its daemons start under dapple-run.
/// A launch agent that dapple-run did not set is the user's, and is kept.
void add_open_mpi_agent(std::vector<Variable>& variables) {
  const std::string name = "OMPI_MCA_orte_launch_agent";
  const std::string program = get_program_path();
  if (!is_plain_word(program)) return;
  const std::string previous = get_variable(name);
  const bool is_users = is_set(name) && !previous.contains("/dapple-run --settings=");
  variables.push_back(
      {name,
       is_users ? previous : std::format("{} --settings={} orted", program, pack_settings())});
}

/// The mpirun of HP-MPI and Platform MPI passes a variable to other hosts only if it has "-e" for
/// it. It takes further options from MPIRUN_OPTIONS, where the user's come last and so win.
void add_platform_mpi_options(std::vector<Variable>& variables) {
  const std::string name = "MPIRUN_OPTIONS";
  const std::string first_option = std::format("-e {}=", run_marker_variable);
  constexpr std::string_view last_option = "-e LD_PRELOAD=";
  std::string user_options = get_variable(name);
  // Scripts for other launchers use this name too. These two have no option that starts with "--".
  if ((' ' + user_options).contains(" --")) return;
  if (const size_t begin = user_options.find(first_option); begin != std::string::npos) {
    const size_t last = std::min(user_options.find(last_option, begin), user_options.size());
    user_options.erase(begin, user_options.find(' ', last + last_option.size()) - begin);
  }

  std::string options;
  const auto add_option = [&](const Variable& variable) {
    // No quoting is documented. A path with this replacement does not exist, so the open fails.
    std::string value = variable.value;
    std::ranges::replace_if(value, [](char c) { return whitespace_characters.contains(c); }, '_');
    options += std::format("-e {}={} ", variable.name, value);
  };
  for (const Variable& variable : variables) {
    if (is_provider_variable(variable.name) || variable.name.starts_with("MPI_")) {
      add_option(variable);
    }
  }
  add_option(*std::ranges::find(variables, "LD_PRELOAD", &Variable::name));
  options += trim_whitespace(user_options);
  variables.push_back({name, std::string{trim_whitespace(options)}});
}

}  // namespace

std::string get_variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr ? value : "";
}

std::vector<Variable> get_job_environment(bool is_dapple_required) {
  std::vector<Variable> variables = get_loader_variables();
  for (const auto& [name, value] : get_provider_variables()) variables.push_back({name, value});
  add_stack_settings(variables, is_dapple_required);
  add_open_mpi_agent(variables);
  add_platform_mpi_options(variables);
  return variables;
}

}  // namespace dapple::run
