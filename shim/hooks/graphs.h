// Graph allocations. A node only names a size; the memory is taken when the graph is uploaded or launched.
#pragma once

#include <tuple>

#include "shim/books/pools.h"
#include "shim/books/streams.h"

namespace gpuguard::hooks {

// Nodes share memory, so only one that is too large by itself can be refused this early.
CUresult add_allocation(Card* card, Bytes size, auto add) {
  if (card == nullptr) return add();
  if (size > card->budget.limit()) return refuse(*card, size);
  expect_graph_memory(*card);
  return add();
}

CUresult add_allocation_node(auto real, CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                             std::size_t count, CUDA_MEM_ALLOC_NODE_PARAMS* params) {
  const auto add = [&] { return real(node, graph, dependencies, count, params); };
  return params != nullptr ? add_allocation(card_at(params->poolProps.location), params->bytesize, add)
                           : add();
}

CUresult add_node(auto real, auto... args) {
  const auto add = [&] { return real(args...); };
  const auto* params = std::get<CUgraphNodeParams*>(std::tuple(args...));
  if (params == nullptr || params->type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) return add();
  return add_allocation(card_at(params->alloc.poolProps.location), params->alloc.bytesize, add);
}

CUresult run_graph(auto real, CUgraphExec graph, CUstream stream) {
  if (!books().has_graph_memory) return real(graph, stream);
  // A trim between the upload and the launch would have the launch take the memory again, unseen.
  const std::lock_guard upkeep(books().upkeep);
  const CUresult admitted = admit_graph(graph, meant_by(stream));
  return admitted == CUDA_SUCCESS ? real(graph, stream) : admitted;
}

CUresult instantiate_graph(auto real, CUgraphExec* instance, CUgraph graph,
                           CUDA_GRAPH_INSTANTIATE_PARAMS* params) {
  if (!books().has_graph_memory) return real(instance, graph, params);
  const std::lock_guard upkeep(books().upkeep);
  const CUresult result = real(instance, graph, params);
  if (result != CUDA_SUCCESS || (params->flags & CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD) == 0) return result;
  const CUresult admitted = admit_graph(*instance, meant_by(params->hUploadStream));
  if (admitted == CUDA_SUCCESS) return result;
  driver().cuGraphExecDestroy(std::exchange(*instance, nullptr));
  params->result_out = CUDA_GRAPH_INSTANTIATE_ERROR;
  return admitted;
}

}  // namespace gpuguard::hooks
