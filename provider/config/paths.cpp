#include "config/paths.h"

#include <pwd.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>
#include <vector>

#include "base/strings.h"

namespace dapple {
namespace {

/// An empty `user_name` means this process's user.
std::optional<std::string> find_home_directory(const std::string& user_name) {
  const char* variable = secure_getenv("HOME");
  if (user_name.empty() && variable != nullptr && *variable != '\0') return variable;
  std::vector<char> buffer(16'384);
  passwd storage{};
  passwd* user = nullptr;
  if (user_name.empty()) {
    getpwuid_r(geteuid(), &storage, buffer.data(), buffer.size(), &user);
  } else {
    getpwnam_r(user_name.c_str(), &storage, buffer.data(), buffer.size(), &user);
  }
  if (user == nullptr) return std::nullopt;
  return user->pw_dir;
}

}  // namespace

std::string expand_path(std::string_view text) {
  text = trim_whitespace(text);
  if (text.size() > 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'')) {
    text = text.substr(1, text.size() - 2);
  }
  const std::string_view first = text.substr(0, text.find('/'));
  std::optional<std::string> home;
  if (first == "$HOME" || first == "${HOME}") home = find_home_directory("");
  if (first.starts_with('~')) home = find_home_directory(std::string{first.substr(1)});
  return home ? home->append(text.substr(first.size())) : std::string{text};
}

}  // namespace dapple
