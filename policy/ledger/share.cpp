#include "policy/ledger/share.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "policy/readable.h"
#include "policy/uncancellable.h"

namespace gpuguard::ledger {
namespace {

constexpr std::int64_t kRetryEveryMs = 1000;
constexpr std::int64_t kLongestContestMs = 100;
constexpr int kMostTries = 100;

// The descriptors that hold a slot's lock, by the file that they were opened on. A program may reuse the
// numbers.
struct LockHolder {
  std::atomic<int> descriptor;
  std::atomic<ino_t> inode;
};
constinit std::array<LockHolder, 64> lock_holders{};

bool is_open_on(int descriptor, ino_t inode) {
  struct stat status {};
  return inode != 0 && fstat(descriptor, &status) == 0 && status.st_ino == inode &&
         status.st_size == sizeof(Layout);
}

void remember_lock_holder(int descriptor, ino_t inode) {
  for (LockHolder& holder : lock_holders) {
    if (is_open_on(holder.descriptor, holder.inode)) continue;
    holder.descriptor = descriptor;
    holder.inode = inode;
    return;
  }
}

[[noreturn]] void fail(int error, const std::string& what) {
  throw std::system_error(error, std::generic_category(), what);
}

}  // namespace

Share::Share(Address address, const Description& description, const Member& member)
    : address_(std::move(address)),
      path_(folder_path(address_.base, geteuid()) + '/' + address_.name),
      description_(description),
      member_(member) {
  check();
}

void Share::check() {
  checked_tick_ = fine_tick();
  const std::int64_t now_ms = coarse_time_ms();
  if (ledger_ != nullptr ? is_intact() : now_ms < retry_ms_) return;
  const Uncancellable uncancellable;
  detach();
  try {
    attach();
  } catch (const std::exception& problem) {
    detach();
    retry_ms_ = now_ms + kRetryEveryMs;
    if (!std::exchange(has_had_problem_, true)) problem_ = problem.what();
  }
}

bool Share::is_intact() const {
  struct stat status {};
  return stat(path_.c_str(), &status) == 0 && status.st_ino == inode_ && status.st_size == sizeof(Layout) &&
         is_mapping_intact();
}

bool Share::is_mapping_intact() const {
  if (!is_readable(&ledger_->members.back())) return false;
  const Holding published = atomically(ledger_->holdings[slot_]).load();
  return atomically(ledger_->magic) == kMagic && slot_ < slots_in_use() &&
         std::memcmp(&published, &own_, sizeof own_) == 0;
}

void Share::attach() {
  for (int tries = 1; !try_attach(make_own_folder(address_.base), tries >= kMostTries); ++tries) {
    detach();
    if (tries > kMostTries) throw std::runtime_error(path_ + " has no free slot");
    usleep(1000);
  }
}

bool Share::try_attach(const File& folder, bool is_last_try) {
  if (faccessat(folder.get(), address_.name.c_str(), F_OK, 0) != 0) {
    for (const std::string& finished : ledger_names(folder_path(address_.base, geteuid())))
      remove_if_unused(folder, finished);
  }
  File file = File::open(folder, address_.name, O_RDWR | O_CREAT);
  if (!file && errno == ENOENT) return false;
  if (!file) fail(errno, "cannot open " + path_);
  const struct stat status = file.status();
  std::uint64_t magic = 0;
  if (pread(file.get(), &magic, sizeof magic, 0) < 0 || (magic != 0 && magic != kMagic) ||
      !S_ISREG(status.st_mode) || status.st_size > static_cast<off_t>(sizeof(Layout))) {
    remove_if_unused(folder, address_.name);
    throw std::runtime_error(path_ + " is damaged, or from another version");
  }
  // With its pages in hand, a full file system cannot raise SIGBUS later. Past ulimit -f it would raise
  // SIGXFSZ.
  rlimit largest{};
  getrlimit(RLIMIT_FSIZE, &largest);
  if (const int error =
          largest.rlim_cur < sizeof(Layout) ? EFBIG : posix_fallocate(file.get(), 0, sizeof(Layout))) {
    if (error == EINTR) return false;
    fail(error, "cannot extend " + path_);
  }
  inode_ = status.st_ino;
  remember_lock_holder(file.get(), inode_);
  void* mapping = mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapping == MAP_FAILED) fail(errno, "cannot map " + path_);
  madvise(mapping, sizeof(Layout), MADV_DONTFORK);
  ledger_ = static_cast<Layout*>(mapping);

  const auto slot = claim_slot(file);
  // Someone who was removing the file has stopped halfway, if the locks cover slots that nobody has used.
  if (!slot && is_last_try && slots_in_use() < kSlots) unlinkat(folder.get(), address_.name.c_str(), 0);
  if (!slot || file.status().st_nlink == 0) return false;

  slot_ = *slot;
  own_.generation = atomically(ledger_->holdings[slot_]).load().generation + 1;
  ledger_->members[slot_] = member_;
  for (auto count = atomically(ledger_->slots_in_use).load(); count <= slot_;) {
    if (atomically(ledger_->slots_in_use).compare_exchange_weak(count, slot_ + 1)) break;
  }
  if (magic == 0) ledger_->description = description_;
  if (std::uint64_t unset = 0; changed_limit_)
    atomically(ledger_->changed_limit).compare_exchange_strong(unset, seal(*changed_limit_));
  atomically(ledger_->magic) = kMagic;
  publish(own_.bytes, false, std::memory_order_seq_cst);

  // The mapping keeps the open file, and so its lock, until exit or exec, with no descriptor that the program
  // could close. An overlay file system maps another file, and there a descriptor has to stay.
  file = File();
  file = File::open(folder, address_.name, O_RDWR);
  if (file && !file.is_locked(slot_, 1)) {
    remember_lock_holder(file.get(), inode_);
    if (!file.try_lock(slot_, 1)) return false;
    lock_holder_ = std::move(file);
    publish(own_.bytes, false, std::memory_order_seq_cst);
  }
  return is_intact();
}

// Only an empty slot: a process stopped just after locking a dead one's would keep that memory charged.
std::optional<std::size_t> Share::claim_slot(const File& file) {
  sweep(file);
  for (std::size_t slot = 0; slot < kSlots; ++slot) {
    if ((slot >= slots_in_use() || atomically(ledger_->holdings[slot]).load().bytes == 0) &&
        file.try_lock(slot, 1))
      return slot;
  }
  return std::nullopt;
}

void Share::detach() {
  if (ledger_ != nullptr) munmap(std::exchange(ledger_, nullptr), sizeof(Layout));
  if (lock_holder_ && !is_open_on(lock_holder_.get(), inode_)) lock_holder_.release();
  lock_holder_ = File();
  slot_ = kSlots;
}

void Share::close_inherited() {
  for (LockHolder& holder : lock_holders) {
    if (is_open_on(holder.descriptor, holder.inode.exchange(0))) close(holder.descriptor);
  }
}

void Share::sweep() {
  check();
  swept_ms_ = coarse_time_ms();
  if (ledger_ == nullptr || survey().others == 0) return;
  const Uncancellable uncancellable;
  const File file = File::open(File(), path_, O_RDWR);
  if (file && file.status().st_ino == inode_) sweep(file);
}

void Share::sweep(const File& file) {
  for (std::size_t slot = 0; slot < slots_in_use(); ++slot) {
    Holding seen = atomically(ledger_->holdings[slot]).load();
    if (slot == slot_ || seen.bytes == 0 || file.is_locked(slot, 1)) continue;
    atomically(ledger_->holdings[slot]).compare_exchange_strong(seen, {0, 0, seen.generation});
  }
}

std::size_t Share::slots_in_use() const {
  return std::min<std::size_t>(atomically(ledger_->slots_in_use), kSlots);
}

Share::Survey Share::survey() const {
  Survey survey;
  for (std::size_t slot = 0, count = slots_in_use(); slot < count; ++slot) {
    if (slot == slot_) continue;
    const Holding holding = atomically(ledger_->holdings[slot]).load();
    survey.others += holding.bytes;
    survey.other_holders += holding.bytes != 0 ? 1 : 0;
    if (holding.is_pending != 0) (slot < slot_ ? survey.has_earlier_rival : survey.has_later_rival) = true;
  }
  return survey;
}

void Share::publish(Bytes size, bool is_pending, std::memory_order order) {
  own_ = {std::min(size, kMostBytes), is_pending ? 1U : 0U, own_.generation};
  if (ledger_ != nullptr) atomically(ledger_->holdings[slot_]).store(own_, order);
}

void Share::raise_peak(Bytes total) {
  for (Bytes peak = atomically(ledger_->peak);
       total > peak && !atomically(ledger_->peak).compare_exchange_weak(peak, total);) {
  }
}

bool Share::try_raise(Bytes to, Bytes limit) {
  const Bytes before = own_.bytes;
  const bool has_won = ledger_ == nullptr || contend(to, limit);
  publish(has_won ? to : before, false, std::memory_order_release);
  return has_won;
}

// Claim first and look second, so that of two racers at least one sees the other. Where both do, the later
// slot gives way. A rival that is stopped in mid-claim counts as having won.
bool Share::contend(Bytes to, Bytes limit) {
  const Bytes before = own_.bytes;
  std::int64_t deadline_ms = 0;
  for (Survey seen = survey();; seen = survey()) {
    const bool fits = plus(seen.others, to) <= limit;
    if (fits && own_.is_pending != 0) {
      raise_peak(seen.others + to);
      return true;
    }
    if (fits) {
      publish(to, true, std::memory_order_seq_cst);
      continue;
    }
    if (!seen.has_earlier_rival && !seen.has_later_rival) return false;
    if (deadline_ms == 0) deadline_ms = coarse_time_ms() + kLongestContestMs;
    if (coarse_time_ms() > deadline_ms) return false;
    if (seen.has_earlier_rival) publish(before, false, std::memory_order_seq_cst);
    sched_yield();
  }
}

void Share::set(Bytes to) {
  const bool is_higher = to > own_.bytes;
  const bool is_shared = is_attached();
  publish(to, false, std::memory_order_release);
  if (is_higher && is_shared) raise_peak(survey().others + to);
}

void Share::count_refusal(Bytes size) {
  if (!is_attached()) return;
  ++atomically(ledger_->refusals);
  atomically(ledger_->refused_bytes) += std::min(size, description_.total);
}

Admission Share::admission() {
  return is_attached() ? atomically(ledger_->admission).load() : Admission::none;
}

void Share::set_admission(Admission from, Admission to) {
  if (is_attached()) atomically(ledger_->admission).compare_exchange_strong(from, to);
}

void Share::remove_if_last() const {
  if (const File folder = File::open(File(), folder_path(address_.base, geteuid()), O_RDONLY | O_DIRECTORY)) {
    remove_if_unused(folder, address_.name, slot_);
  }
}

}  // namespace gpuguard::ledger
