#pragma once

#include "policy/base/bytes.h"

namespace gpuguard {

// All that a process has ever put on a card and taken off it. The first rises after the card's figure does,
// and the second before. So a reading of the first, then of the card, then of the second gives a part of the
// card's figure that was surely this process's.
struct Flow {
  Bytes taken;
  Bytes released;
};

}  // namespace gpuguard
