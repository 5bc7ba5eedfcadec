#pragma once

#include <string>
#include <string_view>

namespace dapple {

/// Does to a path what a shell would have done, for one that came from dat.conf, a container's
/// environment file or the middle of a word. It removes surrounding whitespace and quotes, and
/// expands a leading ~, ~USER, $HOME or ${HOME}. An unknown user's prefix stays as it is.
std::string expand_path(std::string_view text);

}  // namespace dapple
