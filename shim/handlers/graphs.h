// Graph allocations. A node only names a size; the memory is taken when the graph is uploaded or launched.
#pragma once

#include <tuple>

#include "shim/handlers/streams.h"
#include "shim/session/session.h"

namespace gpuguard::hooks {

// Nodes share memory, so only one that is too large by itself can be refused this early.
CUresult add_allocation(const Call& call, Card* card, Bytes size, auto add) {
  if (card == nullptr) return add();
  if (size > card->limit()) return call.tracking.admission.refuse(*card, size, call.events);
  call.tracking.pools.expect_graph_memory(*card);
  return add();
}

CUresult add_allocation_node(const Call& call, auto real, CUgraphNode* node, CUgraph graph,
                             const CUgraphNode* dependencies, std::size_t count,
                             CUDA_MEM_ALLOC_NODE_PARAMS* params) {
  const auto add = [&] { return real(node, graph, dependencies, count, params); };
  if (params == nullptr) return add();
  return add_allocation(call, call.tracking.cards.at(params->poolProps.location, call.events),
                        params->bytesize, add);
}

CUresult add_node(const Call& call, auto real, auto... args) {
  const auto add = [&] { return real(args...); };
  const auto* params = std::get<CUgraphNodeParams*>(std::tuple(args...));
  if (params == nullptr || params->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) return add();
  return add_allocation(call, call.tracking.cards.at(params->alloc.poolProps.location, call.events),
                        params->alloc.bytesize, add);
}

// Uploads a graph, which is when its allocations take memory, and refuses it if they do not fit. Any other
// failure is left for the program's own call to meet.
inline CUresult admit_graph(const Call& call, CUgraphExec graph, CUstream stream, const HandlesHeld& held) {
  Tracking& tracking = call.tracking;
  for (Card* card : tracking.cards.all()) {
    Pool* pool = tracking.pools.graph_memory(*card, Locked(tracking.lock));
    if (pool == nullptr || tracking.cuda.is_capturing(stream)) continue;
    if (card->is_measurement_due(coarse_time_ms())) tracking.meter.measure(*card, held, call.events);
    Bytes growth = 0;
    const auto estimate = [](const Locked&) { return cost_between(0, 0); };
    const auto upload = [&] {
      const CUresult uploaded = call.driver().cuGraphUpload(graph, stream);
      if (uploaded != CUDA_SUCCESS) card->measure_soon();
      return uploaded == CUDA_ERROR_OUT_OF_MEMORY ? uploaded : CUDA_SUCCESS;
    };
    const auto settle = [&](Reservation& reservation) {
      const RelaxedCapture relaxed(tracking.cuda);
      const PoolReading reading = tracking.pools.read(*pool);
      const Queue queue = queue_of(tracking.cuda, stream);
      const Locked locked(tracking.lock);
      tracking.queued_frees.watch(queue, locked);
      growth = Pools::growth(*pool, reading, 0, locked);
      return Pools::try_charge(*pool, reading, 0, reservation, locked);
    };
    const auto undo = [&] { tracking.admission.make_room(*card, call.events, &held); };
    const CUresult result =
        tracking.admission.admit(Request{*card, growth, estimate, upload, settle, undo}, call.events, &held);
    if (result != CUDA_SUCCESS) return result;
  }
  return CUDA_SUCCESS;
}

CUresult run_graph(const Call& call, auto real, CUgraphExec graph, CUstream stream) {
  if (!call.tracking.pools.has_graph_memory()) return real(graph, stream);
  // A trim between the upload and the launch would have the launch take the memory again, unseen.
  const HandlesHeld held(call.tracking.handles);
  const CUresult admitted = admit_graph(call, graph, meant_by(call, stream), held);
  return admitted == CUDA_SUCCESS ? real(graph, stream) : admitted;
}

CUresult instantiate_graph(const Call& call, auto real, CUgraphExec* instance, CUgraph graph,
                           CUDA_GRAPH_INSTANTIATE_PARAMS* params) {
  if (!call.tracking.pools.has_graph_memory()) return real(instance, graph, params);
  const HandlesHeld held(call.tracking.handles);
  const CUresult result = real(instance, graph, params);
  if (result != CUDA_SUCCESS || (params->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) == 0) return result;
  const CUresult admitted = admit_graph(call, *instance, meant_by(call, params->hUploadStream), held);
  if (admitted == CUDA_SUCCESS) return result;
  call.driver().cuGraphExecDestroy(std::exchange(*instance, nullptr));
  params->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
  return admitted;
}

}  // namespace gpuguard::hooks
