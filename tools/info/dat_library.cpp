#include "tools/info/dat_library.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <format>
#include <memory>

#include "base/error.h"
#include "base/linux.h"
#include "tools/info/child.h"
#include "tools/info/report.h"

namespace dapple::info {
namespace {

std::string write_temporary_registry(const std::string& text) {
  const int file = create_anonymous_file();
  if (write(file, text.data(), text.size()) != std::ssize(text)) {
    tool::fail("cannot write a trial registry: {}", get_errno_text(errno));
  }
  return std::format("/proc/self/fd/{}", file);
}

void* load_libdat(const std::string& registry_path) {
  if (!registry_path.empty()) setenv("DAT_OVERRIDE", registry_path.c_str(), 1);
  void* handle = dlopen("libdat2.so.2", RTLD_NOW | RTLD_GLOBAL);
  if (handle == nullptr) tool::fail("{}; use dapple-run, or install libdapl2", dlerror());
  return handle;
}

}  // namespace

DatLibrary::DatLibrary(const std::string& registry_path) : handle_{load_libdat(registry_path)} {}

DatLibrary::DatLibrary(const RegistryLine& line)
    : DatLibrary{line.text.empty() ? "" : write_temporary_registry(line.text + '\n')} {}

bool uses_own_libdat() {
  static const bool own = run_in_child(10, [] {
                            Dl_info library{};
                            dladdr(DatLibrary{"/dev/null"}.symbol("dat_ia_openv"), &library);
                            return std::string_view{library.dli_fname}.contains("/dapple/") ? 0 : 1;
                          }).status == 0;
  return own;
}

DAT_RETURN DatLibrary::open(const RegistryLine& line, DAT_IA_HANDLE& ia) const {
  std::string name = line.name;
  DAT_EVD_HANDLE async_evd = nullptr;
  return DAT_FUNCTION(*this, dat_ia_openv)(name.data(), 8, &async_evd, &ia, line.major, line.minor,
                                           line.thread_safe ? DAT_TRUE : DAT_FALSE);
}

std::string DatLibrary::format_code(DAT_RETURN code) const {
  const char* type = "";
  const char* subtype = "";
  if (DAT_FUNCTION(*this, dat_strerror)(code, &type, &subtype) != DAT_SUCCESS) {
    return std::format("{:#x}", code);
  }
  return DAT_GET_SUBTYPE(code) == DAT_NO_SUBTYPE ? type : std::format("{} {}", type, subtype);
}

void* DatLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) tool::fail("this libdat2 has no function {}", name);
  return address;
}

int create_anonymous_file() {
  const auto file = static_cast<int>(syscall(SYS_memfd_create, "dapple-info", MFD_CLOEXEC));
  if (file >= 0) return file;
  // Linux before 3.17 has no memfd.
  const std::unique_ptr<FILE, int (*)(FILE*)> temporary{std::tmpfile(), std::fclose};
  if (!temporary) tool::fail("cannot make a temporary file: {}", get_errno_text(errno));
  return dup(fileno(temporary.get()));
}

}  // namespace dapple::info
