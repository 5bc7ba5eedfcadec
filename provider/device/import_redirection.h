#pragma once

#include <span>

namespace dapple {

struct ImportRedirection {
  const char* name;
  void* original;
  void* replacement;
};

/// The definition that a call of the function `name` reaches, which may be a preloaded library's.
void* find_function_definition(const char* name);

/// Points the global offset table of every loaded object but Dapple's own at the replacements. A
/// call through a pointer from `dlsym` still reaches the original. It returns at once if no object
/// has been loaded since the last call, so `redirections` must always be the same. The caller must
/// have disabled cancellation.
void redirect_imports(std::span<const ImportRedirection> redirections);

}  // namespace dapple
