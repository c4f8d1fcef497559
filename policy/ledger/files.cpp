#include "policy/ledger/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <memory>
#include <system_error>

#include "policy/glibc.h"
#include "policy/text.h"

namespace gpuguard::ledger {
namespace {

constexpr std::string_view kFolderPrefix = "gpuguard-";
constexpr std::string_view kSuffix = ".ledger";

// Not XDG_RUNTIME_DIR: cron and Slurm jobs have none, and a job's processes must all agree.
std::string base_or_default(const std::string& base) { return base.empty() ? "/dev/shm" : base; }

struct flock lock_of(std::size_t first_slot, std::size_t count) {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  lock.l_start = static_cast<off_t>(first_slot);
  lock.l_len = static_cast<off_t>(count);
  return lock;
}

std::vector<std::string> entries_of(const std::string& path) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) names.emplace_back(entry->d_name);
  return names;
}

void check_base(const std::string& path, unsigned uid) {
  struct stat link {};
  if (lstat(path.c_str(), &link) == 0 && S_ISLNK(link.st_mode) && link.st_uid != uid && link.st_uid != 0) {
    throw std::runtime_error(path + " is another user's link");
  }
}

}  // namespace

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

File File::open(const File& folder, const std::string& name, int flags) {
  return File(openat(folder ? folder.get() : AT_FDCWD, name.c_str(),
                     flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY, 0600));
}

struct stat File::status() const {
  struct stat status {};
  fstat(descriptor_, &status);
  return status;
}

bool File::try_lock(std::size_t first_slot, std::size_t count) const {
  struct flock lock = lock_of(first_slot, count);
  return count == 0 || fcntl(descriptor_, F_OFD_SETLK, &lock) == 0;
}

bool File::is_locked(std::size_t first_slot, std::size_t count) const {
  struct flock lock = lock_of(first_slot, count);
  // In doubt, it lives: forgetting a live process's memory would lift the cap.
  return fcntl(descriptor_, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

std::string folder_path(const std::string& base, unsigned uid) {
  return fmt::format("{}/{}{}", base_or_default(base), kFolderPrefix, uid);
}

std::vector<unsigned> users_with_folders(const std::string& base) {
  std::vector<unsigned> users;
  for (const std::string& name : entries_of(base_or_default(base))) {
    const std::string digits = name.starts_with(kFolderPrefix) ? name.substr(kFolderPrefix.size()) : "";
    if (all_digits(digits) && digits.size() <= 10) users.push_back(static_cast<unsigned>(std::stoul(digits)));
  }
  return users;
}

File make_own_folder(const std::string& base) {
  check_base(base, geteuid());
  const std::string path = folder_path(base, geteuid());
  if (mkdir(path.c_str(), 0700) != 0 && errno == ENOENT) {
    for (auto end = path.find('/', 1); end != std::string::npos; end = path.find('/', end + 1))
      mkdir(path.substr(0, end).c_str(), 0700);
    mkdir(path.c_str(), 0700);
  }
  if (const int error = errno; access(path.c_str(), F_OK) != 0)
    throw std::system_error(error, std::generic_category(), "cannot make " + path);
  return open_folder(base, geteuid());
}

File open_folder(const std::string& base, unsigned uid) {
  const std::string path = folder_path(base, uid);
  File folder = File::open(File(), path, O_RDONLY | O_DIRECTORY);
  if (!folder) throw std::system_error(errno, std::generic_category(), "cannot open " + path);
  const struct stat status = folder.status();
  if (status.st_uid != uid || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0)
    throw std::runtime_error(path + " is not private to its user");
  return folder;
}

std::string ledger_name(std::string_view job_key, Bytes limit, std::string_view card) {
  // FNV-1a, which unlike std::hash is the same in every build.
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : fmt::format("{} {}", limit, job_key))
    hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return fmt::format("{:016x}-{}{}", hash, card, kSuffix);
}

std::vector<std::string> ledger_names(const std::string& folder) {
  auto names = entries_of(folder);
  std::erase_if(names, [](const std::string& name) { return !name.ends_with(kSuffix); });
  return names;
}

// While every slot is locked nobody can join, and whoever joins later finds that the name has gone.
void remove_if_unused(const File& folder, const std::string& name, std::optional<std::size_t> own_slot) {
  const File file = File::open(folder, name, O_RDWR);
  const std::size_t own = own_slot.value_or(kSlots);
  if (!file || !file.try_lock(0, own) || !file.try_lock(own + 1, minus(kSlots, own + 1))) return;
  if (file.status().st_nlink != 0) unlinkat(folder.get(), name.c_str(), 0);
}

}  // namespace gpuguard::ledger
