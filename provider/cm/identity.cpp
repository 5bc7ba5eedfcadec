#include "cm/identity.h"

#include <sys/utsname.h>
#include <unistd.h>

#include "base/launcher.h"

namespace dapple::cm {

ProcessIdentity::HostName ProcessIdentity::shorten_host_name(std::string_view name) {
  name = name.substr(0, name.find('.'));
  HostName host_name{};
  const bool is_short_enough = name.size() <= host_name.size();
  name.copy(host_name.data(), host_name.size(),
            is_short_enough ? 0 : name.size() - host_name.size());
  if (!is_short_enough) host_name.front() = '~';
  return host_name;
}

ProcessIdentity ProcessIdentity::get_current() {
  utsname system{};
  uname(&system);
  return {shorten_host_name(system.nodename), static_cast<uint32_t>(getpid()), get_launcher_rank()};
}

}  // namespace dapple::cm
