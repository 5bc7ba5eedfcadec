#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace dapple::registration {

/// Replaces a text file's contents with `edit(contents)`, so that a reader sees the old
/// text or the new, also after a crash. Follows links, and keeps owner, mode and extended
/// attributes. A missing file reads as empty. Returns whether anything changed; throws, with
/// nothing changed, on failure.
bool rewrite_file(const std::filesystem::path& path,
                  const std::function<std::string(const std::string&)>& edit);

}  // namespace dapple::registration
