// Include this instead of <format>. Instantiating the standard library's formatting engine costs
// about 5 s in each translation unit, and libstdc++ 16 declares it extern only in C++20 mode.
// format.cpp has the one instantiation.
#pragma once

#include <format>

#if _GLIBCXX_RELEASE == 16
#define DAPPLE_FORMAT_ENGINE                                               \
  std::__format::_Sink_iter<char> std::__format::__do_vformat_to<char, 1>( \
      std::__format::_Sink_iter<char>, std::string_view, std::format_context&)

extern template DAPPLE_FORMAT_ENGINE;
#endif
