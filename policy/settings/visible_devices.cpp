#include "policy/settings/visible_devices.h"

#include <charconv>

#include "policy/base/text.h"
#include "policy/settings/limit.h"

namespace gpuguard {

std::optional<long> index_in(std::string_view entry) {
  while (entry.starts_with(' ') || entry.starts_with('+')) entry.remove_prefix(1);
  long index = -1;
  std::from_chars(entry.data(), entry.data() + entry.size(), index);
  return index >= 0 ? std::optional(index) : std::nullopt;
}

std::optional<int> index_of_ordinal(std::optional<std::string_view> visible_devices, int ordinal) {
  if (ordinal < 0) return std::nullopt;
  if (!visible_devices) return ordinal;
  const auto entries = split(*visible_devices, ',');
  return ordinal < std::ssize(entries) ? index_in(entries[ordinal]) : std::nullopt;
}

int predicted_ordinal(std::optional<std::string_view> visible_devices, int index, std::string_view uuid) {
  if (!visible_devices) return index;
  int ordinal = 0;
  for (auto entry : split(*visible_devices, ',')) {
    while (entry.starts_with(' ')) entry.remove_prefix(1);
    if (entry.starts_with("GPU-") || entry.starts_with("MIG-")) {
      if (uuid_matches(entry, uuid)) return ordinal;
    } else if (const auto named = index_in(entry); !named) {
      break;  // An invalid entry ends the list.
    } else if (named == index) {
      return ordinal;
    }
    ++ordinal;
  }
  return -1;
}

}  // namespace gpuguard
