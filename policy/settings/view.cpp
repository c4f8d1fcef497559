#include "policy/settings/view.h"

namespace gpuguard {

View View::of(const Settings& settings, Bytes limit, Bytes total) {
  View view{.limit = limit};
  const Bytes budget = std::min(total, view.limit);
  if (settings.headroom) {
    view.headroom = settings.headroom->of(budget);
  } else if (settings.growth != Growth::off) {
    view.headroom = std::clamp(budget / 10, 256 * kMiB, kGiB);
  }
  // Programs divide by the total, so some of it must show.
  if (view.headroom >= budget) view.headroom = budget / 2;
  return view;
}

}  // namespace gpuguard
