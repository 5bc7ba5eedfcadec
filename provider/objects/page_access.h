// Finds out whether memory may be read and written, without raising a signal.
#pragma once

#include <cstdint>
#include <string_view>

namespace dapple {

/// Why an access to some page of a range would raise SIGSEGV or SIGBUS.
enum class PageFault { none, unmapped, unreadable, read_only, past_end_of_file };

/// Checks a range that is not empty and does not wrap. It changes no byte, and touches a page or
/// two of each mapping. Of a huge range that is not in memory, it touches only the ends of files.
/// The caller must have disabled cancellation.
PageFault check_pages(uint64_t address, uint64_t length, bool writing);

/// The cause and the remedy, for a message about "these bytes".
std::string_view describe(PageFault fault);

}  // namespace dapple
