// System V shared memory. Unlike a file it needs no folder, no room on a file system and no descriptor, and
// while a process has it attached nobody can take it away or cut it short.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace gpuguard::ledger {

// What tells one kind of segment from another.
struct SegmentKind {
  std::size_t size;
  int mode;
};

// A segment is known by its size, so that builds with other layouts leave it alone. A row's padding can hide
// the growth of a record, so the records' own sizes go into that too.
template <class Layout, class... Records>
constexpr std::size_t size_that_marks() {
  return (sizeof(Layout) + ... + sizeof(Records));
}

// An attached segment. Its first word belongs to this class.
class Segment {
 public:
  // The one segment of this kind that is this user's, made if there is none. Throws std::system_error.
  static Segment own(SegmentKind kind);
  // Those that exist, apart from the `known` ids: this user's, or every user's that may be read.
  static std::vector<Segment> existing(SegmentKind kind, bool of_all_users, std::span<const int> known = {});

  // The users who have one in use, whether or not it may be read.
  static std::vector<unsigned> users_of(SegmentKind kind);

  Segment(Segment&& other) noexcept
      : id_(other.id_),
        uid_(other.uid_),
        is_writable_(other.is_writable_),
        memory_(std::exchange(other.memory_, nullptr)) {}
  Segment& operator=(Segment&&) = delete;
  ~Segment();

  [[nodiscard]] void* memory() const { return memory_; }
  [[nodiscard]] int id() const { return id_; }
  [[nodiscard]] unsigned uid() const { return uid_; }
  [[nodiscard]] bool is_writable() const { return is_writable_; }

 private:
  Segment(int id, unsigned uid);

  static std::vector<Segment> attach_all(SegmentKind kind, bool of_all_users,
                                         std::span<const int> known = {});
  [[nodiscard]] bool is_chosen() const;
  bool try_choose();
  bool try_discard();

  int id_;
  unsigned uid_;
  bool is_writable_ = true;
  void* memory_;
};

// A beacon is an empty segment that only its maker has attached. The kernel removes it when that process
// exits or calls exec, which any process can see, in whichever pid namespace.
inline constexpr int kNoBeacon = -1;
int light_beacon();
bool is_beacon_lit(int id);

}  // namespace gpuguard::ledger
