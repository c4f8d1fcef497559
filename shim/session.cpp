#include "shim/session.h"

#include <fmt/format.h>
#include <pthread.h>
#include <sys/auxv.h>
#include <unistd.h>
#include <unwind.h>

#include "policy/site.h"
#include "shim/books/cards.h"
#include "shim/explain/history.h"
#include "shim/growth.h"
#include "shim/interruption.h"
#include "shim/lineage.h"
#include "shim/log/output.h"
#include "shim/saved_errno.h"

namespace gpuguard {
namespace {

bool asks_for_policy(const Settings& settings, const Chain& chain) {
  return chain.has_limit() || chain.is_enclosed() || settings.growth != Growth::off || settings.headroom ||
         settings.wants_figures() || !settings.errors.empty();
}

// pthread_exit and cancellation unwind with the host's libgcc, but reach our frames through our static copy,
// which aborts unless it has unwound once before.
void prime_unwinder() {
  _Unwind_Backtrace([](_Unwind_Context*, void*) { return _URC_END_OF_STACK; }, nullptr);
}

// The parent's locks may be held and its device memory is not the child's, so the child starts afresh.
void after_fork_in_child() {
  the_session.abandon();
  the_history.abandon();
  ++context_generation;
}

[[gnu::constructor]] void at_load(int argc, char** argv) {
  const SavedErrno saved_errno;
  next_loader();
  pthread_atfork(nullptr, nullptr, after_fork_in_child);
  if (getauxval(AT_SECURE) == 0) {
    set_growth_switches_at_load();
    mark_process_tree({argv, static_cast<std::size_t>(argc)});
  }
}

[[gnu::destructor]] void at_exit() {
  Session* ending = the_session.peek();
  if (ending == nullptr || ending->pid != getpid()) return;
  if (ending->books.trace) ending->books.trace->finish();
  if (is_hook_interrupted()) return;
  try {
    ending->log.report_folded();
    report_peaks();
  } catch (const std::exception&) {  // Out of host memory: the exit goes on without the summary.
  }
}

}  // namespace

Session::Session()
    : pid(getpid()),
      settings(load_settings(environ, account_name)),
      chain(own_chain(settings)),
      has_policy(asks_for_policy(settings, chain)),
      log(settings) {
  prime_unwinder();
  if (!settings.trace.empty())
    books.trace = std::make_unique<Trace>(expand_path(settings.trace), chain.innermost_job());
}

void announce(Session& started) {
  for (const auto& error : started.settings.errors) started.log.say(LogLevel::critical, "setting", error);
  for (const auto& warning : started.settings.warnings) started.log.say(LogLevel::warn, "setting", warning);
  if (started.settings.wait.count() != 0 && !started.chain.has_limit()) {
    started.log.say(LogLevel::warn, "setting",
                    "GPUGUARD_WAIT waits for a limit to be free, and GPUGUARD_LIMIT is not set");
  }
  if (started.settings.growth != Growth::off) set_growth_switches_late(started.log);
}

}  // namespace gpuguard
