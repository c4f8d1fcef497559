#include "policy/ledger/reader.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <system_error>

#include "policy/ledger/files.h"

namespace gpuguard::ledger {
namespace {

template <std::size_t Size>
std::string text_of(const std::array<char, Size>& field) {
  return {field.begin(), std::ranges::find(field, '\0')};
}

File open_ledger(const File& folder, unsigned uid, const std::string& name, int flags) {
  File file = File::open(folder, name, flags);
  const struct stat status = file.status();
  return S_ISREG(status.st_mode) && status.st_uid == uid && status.st_size == sizeof(Layout) ? std::move(file)
                                                                                             : File();
}

bool read_part(const File& file, void* into, std::size_t size, std::size_t offset) {
  return pread(file.get(), into, size, static_cast<off_t>(offset)) == static_cast<ssize_t>(size);
}

std::optional<Account> read_from(const File& folder, unsigned uid, const std::string& name) {
  const File file = open_ledger(folder, uid, name, O_RDONLY);
  const auto ledger = std::make_unique_for_overwrite<Layout>();
  if (!read_part(file, ledger.get(), offsetof(Layout, holdings), 0) || ledger->magic != kMagic)
    return std::nullopt;
  const std::size_t slots = std::min<std::size_t>(ledger->slots_in_use, kSlots);
  if (!read_part(file, &ledger->holdings, slots * sizeof(Holding), offsetof(Layout, holdings)) ||
      !read_part(file, &ledger->members, slots * sizeof(Member), offsetof(Layout, members))) {
    return std::nullopt;
  }
  const Description& about = ledger->description;
  Account account{uid,
                  name,
                  text_of(about.job),
                  text_of(about.uuid),
                  static_cast<int>(about.ordinal),
                  about.total,
                  unseal(ledger->changed_limit).value_or(about.limit),
                  0,
                  ledger->peak,
                  ledger->refusals,
                  ledger->refused_bytes,
                  ledger->admission,
                  {}};
  for (std::size_t slot = 0; slot < slots; ++slot) {
    if (!file.is_locked(slot, 1)) continue;
    account.holders.push_back(
        {ledger->members[slot].pid, text_of(ledger->members[slot].name), ledger->holdings[slot].bytes});
    account.used += account.holders.back().used;
  }
  std::ranges::stable_sort(account.holders, std::greater{}, &Holder::used);
  return account.holders.empty() ? std::nullopt : std::optional(std::move(account));
}

// A folder that is missing, or not private, holds no jobs.
File folder_if_sound(const std::string& base, unsigned uid) {
  try {
    return open_folder(base, uid);
  } catch (const std::runtime_error&) {
    return File();
  }
}

}  // namespace

std::optional<Account> read_account(const std::string& base, unsigned uid, const std::string& file) {
  const File folder = folder_if_sound(base, uid);
  return folder ? read_from(folder, uid, file) : std::nullopt;
}

std::vector<Account> read_accounts(const std::string& base, unsigned uid) {
  std::vector<Account> accounts;
  const File folder = folder_if_sound(base, uid);
  if (!folder) return accounts;
  for (const std::string& name : ledger_names(folder_path(base, uid))) {
    if (auto account = read_from(folder, uid, name)) {
      accounts.push_back(std::move(*account));
    } else if (uid == geteuid()) {
      remove_if_unused(folder, name);
    }
  }
  return accounts;
}

void change_limit(const std::string& base, const Account& account, Bytes limit) {
  const File file = open_ledger(open_folder(base, account.uid), account.uid, account.file, O_WRONLY);
  const std::uint64_t sealed = seal(std::clamp<Bytes>(limit, 1, kMostBytes));
  if (pwrite(file.get(), &sealed, sizeof sealed, offsetof(Layout, changed_limit)) != sizeof sealed) {
    throw std::runtime_error("cannot change the limit of " + account.job + ", which may have just ended");
  }
}

}  // namespace gpuguard::ledger
