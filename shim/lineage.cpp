#include "shim/lineage.h"

#include <cerrno>

#include "policy/accounts/ancestry.h"
#include "policy/accounts/recall.h"
#include "shim/environment.h"

namespace gpuguard {
namespace {

// The program may clear its environment.
struct AtLoad {
  Lineage lineage;
  std::string numbering;
};
constinit const AtLoad* at_load = nullptr;

// Numbers in a limit are the ordinals of the process that was given it, even if that picks its cards late.
void follow_own_renumbering(Lineage& lineage, int pid) {
  const std::string now = numbering_in(environ);
  if (at_load == nullptr || at_load->numbering == now) return;
  const auto follow = [&](Job& job) {
    if (job.set_by == pid && job.numbering == at_load->numbering) job.numbering = now;
  };
  std::ranges::for_each(lineage.enclosing, follow);
  follow(lineage.tree);
}

Lineage current_lineage(const Launch& own) {
  if (at_load == nullptr) return find_lineage(own);
  const bool is_new_job = environment_value(kTreeVariable).starts_with(kNewJobMarker);
  Lineage lineage = descend(is_new_job ? std::nullopt : std::optional(at_load->lineage), own);
  follow_own_renumbering(lineage, own.pid);
  return lineage;
}

}  // namespace

void mark_process_tree(std::span<char* const> arguments) {
  const Launch own = own_launch(arguments, environ);
  at_load = new AtLoad{find_lineage(own), numbering_in(environ)};
  const std::string marker = at_load->lineage.marker();
  if (marker != environment_value(kTreeVariable)) set_environment(kTreeVariable, marker.c_str());
  // systemd removes a user's unattached segments at logout, which may come between two of a job's steps.
  if (std::ranges::count(at_load->lineage.enclosing, own.pid, &Job::root) > 0)
    static const auto* const kept_attached [[maybe_unused]] = new auto(ledger::Ledger::existing());
}

Chain own_chain(Settings& settings) {
  const bool is_trusted = settings.may_write_files;
  const Launch own = own_launch({&program_invocation_name, 1}, is_trusted ? environ : nullptr);
  Lineage lineage = is_trusted ? current_lineage(own) : descend(std::nullopt, own);
  if (is_trusted) recall_own_run(lineage);
  return {lineage, own, settings};
}

}  // namespace gpuguard
