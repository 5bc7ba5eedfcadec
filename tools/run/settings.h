// The KEY=VALUE words of dapple-run's command line. Each function throws tool::UsageError.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "tools/support/failure.h"

namespace dapple::run {

/// Whether the word is KEY=VALUE, and not a command whose path has an equals sign.
bool is_setting(std::string_view word);

/// Puts KEY=VALUE into this process's environment. KEY is one of Dapple's options, or a variable of
/// DAT or of a known MPI stack. Returns the name of the variable.
std::string apply_setting(std::string_view word);

/// Makes the paths of the registry and the key absolute, since a rank may change its directory.
void make_path_settings_absolute();

/// Throws if the environment has an option value that would fail every open.
void check_settings();

/// Throws std::runtime_error if the environment names a key file that would fail every open.
void check_key_file();

/// Whether Dapple or its libdat2 reads variables of this form.
bool is_provider_variable(std::string_view name);

/// The settings for Dapple and its libdat2 in this process's environment.
std::map<std::string, std::string> get_provider_variables();

/// Those settings as one word of hexadecimal digits, which survives any shell and launcher.
std::string pack_settings();

/// Applies what `pack_settings` returned on another host.
void apply_packed_settings(std::string_view packed);

}  // namespace dapple::run
