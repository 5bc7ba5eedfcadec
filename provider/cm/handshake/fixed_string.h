#pragma once

#include <array>
#include <format>
#include <string_view>

namespace dapple::cm {

/// Text that is formatted without allocating, since failures must be reported when memory is short.
class FixedString {
 public:
  template <class... Args>
  explicit FixedString(std::format_string<Args...> text, Args&&... args) {
    size_ =
        std::format_to_n(buffer_.data(), buffer_.size(), text, std::forward<Args>(args)...).out -
        buffer_.data();
  }
  operator std::string_view() const { return {buffer_.data(), size_}; }

 private:
  std::array<char, 400> buffer_{};
  size_t size_ = 0;
};

}  // namespace dapple::cm
