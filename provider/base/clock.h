#pragma once

#include <chrono>
#include <ctime>

namespace dapple {

using namespace std::chrono_literals;

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

/// A deadline that never expires.
inline constexpr Time never = Time::max();

inline timespec to_timespec(Duration duration) { return {duration / 1s, (duration % 1s) / 1ns}; }

}  // namespace dapple
