#pragma once

#include <mutex>
#include <string>
#include <string_view>

namespace dapple {

/// One IA's file in `stats_dir`. Any thread may write it, without the IA's lock. A failure is
/// logged once, and has no other effect.
class StatsFile {
 public:
  /// A relative `directory` is resolved now, since the program may call chdir later.
  StatsFile(std::string_view directory, std::string_view file_name);

  /// Replaces the file atomically, and creates the directory if it is missing. Writes that follow
  /// one with `is_final` are ignored.
  void write(std::string_view content, bool is_final);

 private:
  /// Returns 0 or an errno value.
  [[nodiscard]] int replace_content(std::string_view content) const;

  std::string directory_;
  std::string path_;
  std::string temporary_path_;
  std::mutex mutex_;
  bool is_final_ = false;
};

}  // namespace dapple
