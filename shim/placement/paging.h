// GPUGUARD_GROWTH=paged: an arena becomes managed memory, which the card commits at first touch.
#pragma once

#include "shim/tracking/admission.h"

namespace gpuguard {

// Whether a cuMemAlloc of this size on the current context's card should become managed memory.
bool should_page(Tracking& tracking, Card& card, Bytes size, Outbox& events);

void note_paged(const Card& card, Bytes size, Outbox& events);

// After cuIpcGetMemHandle has failed.
void explain_if_paged(Trackers& trackers, CUdeviceptr address, Outbox& events);

}  // namespace gpuguard
