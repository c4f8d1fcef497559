// Where ledgers live, and the locks that show who is alive.
#pragma once

#include <sys/stat.h>

#include <string>
#include <utility>
#include <vector>

#include "policy/ledger/format.h"

namespace gpuguard::ledger {

class File {
 public:
  explicit File(int descriptor = -1) : descriptor_(descriptor) {}
  File(File&& other) noexcept : descriptor_(other.release()) {}
  File& operator=(File&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File();

  // Follows no link, and never blocks.
  static File open(const File& folder, const std::string& name, int flags);

  explicit operator bool() const { return descriptor_ >= 0; }
  [[nodiscard]] int get() const { return descriptor_; }
  int release() { return std::exchange(descriptor_, -1); }
  [[nodiscard]] struct stat status() const;

  // These locks belong to the open file and not to a pid, so pid reuse and namespaces do not confuse them.
  [[nodiscard]] bool try_lock(std::size_t first_slot, std::size_t count) const;
  [[nodiscard]] bool is_locked(std::size_t first_slot, std::size_t count) const;

 private:
  int descriptor_;
};

// `base` is GPUGUARD_STATE_DIR, or empty for the default.
std::string folder_path(const std::string& base, unsigned uid);
std::vector<unsigned> users_with_folders(const std::string& base);

// Both throw std::runtime_error unless the folder is that user's alone. The first makes it if it is missing.
File make_own_folder(const std::string& base);
File open_folder(const std::string& base, unsigned uid);

std::string ledger_name(std::string_view job_key, Bytes limit, std::string_view card);
std::vector<std::string> ledger_names(const std::string& folder);

// Removes the ledger if no slot but `own_slot` has a live process.
void remove_if_unused(const File& folder, const std::string& name,
                      std::optional<std::size_t> own_slot = std::nullopt);

}  // namespace gpuguard::ledger
