#include "tools/simulator/driver/heap.h"

namespace gpusim {
namespace {

constexpr Size kAlignment = 512;
constexpr Size kLargestPacked = kMiB;

}  // namespace

std::optional<Address> FreeRanges::take(Size size) {
  const auto best = by_size_.lower_bound({size, 0});
  if (best == by_size_.end()) return std::nullopt;
  const auto [available, start] = *best;
  remove({start, available});
  if (available > size) give({start + size, available - size});
  return start;
}

Span FreeRanges::give(Span span) {
  const Address end = span.start + span.size;
  if (const auto next = by_start_.find(end); next != by_start_.end() && end % boundary_ != 0) {
    span.size += next->second;
    remove({next->first, next->second});
  }
  if (auto before = by_start_.lower_bound(span.start);
      before != by_start_.begin() && span.start % boundary_ != 0) {
    const auto [start, size] = *--before;
    if (start + size == span.start) {
      span = {start, size + span.size};
      remove({start, size});
    }
  }
  by_start_.emplace(span.start, span.size);
  by_size_.emplace(span.size, span.start);
  return span;
}

void FreeRanges::remove(Span span) {
  by_start_.erase(span.start);
  by_size_.erase({span.size, span.start});
}

std::optional<Address> Heap::take(Size size, Span& fresh) {
  const Size packed = round_up(size, kAlignment);
  if (size <= kLargestPacked) {
    if (const auto hole = holes_.take(packed)) return hole;
  }
  const auto start = size < (Size{1} << 60) ? addresses_->take(round_up(size, kBlock)) : std::nullopt;
  if (!start) return std::nullopt;
  fresh = {*start, round_up(size, kBlock)};
  if (size <= kLargestPacked) holes_.give({*start + packed, kBlock - packed});
  return start;
}

Span Heap::give(Address address, Size size) {
  Span empty{address, round_up(size, kBlock)};
  if (size <= kLargestPacked) {
    empty = holes_.give({address, round_up(size, kAlignment)});
    if (empty.size < kBlock) return {};
    holes_.remove(empty);
  }
  addresses_->give(empty);
  return empty;
}

}  // namespace gpusim
