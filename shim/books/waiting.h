#pragma once

#include "shim/books/card.h"

namespace gpuguard {

// GPUGUARD_WAIT: holds a job's first context until the card has its limit free. Returns false if the time
// runs out.
bool wait_for_room(Card& card);

}  // namespace gpuguard
