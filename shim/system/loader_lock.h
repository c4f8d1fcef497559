#pragma once

namespace gpuguard {

// Runs `work` while no other thread can load or unload a library. It must not throw. This clears dlerror.
void with_loader_lock(void (*work)(void* data), void* data);

template <class Work>
void with_loader_lock(Work work) {
  with_loader_lock([](void* data) { (*static_cast<Work*>(data))(); }, &work);
}

}  // namespace gpuguard
