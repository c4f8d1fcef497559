// Everything gpuguard knows in this process. It starts at the first CUDA or NVML call.
#pragma once

#include <sys/types.h>

#include "policy/accounts/chain.h"
#include "policy/settings.h"
#include "shim/books/accounts.h"
#include "shim/books/books.h"
#include "shim/lazy.h"
#include "shim/log/log.h"

namespace gpuguard {

struct Session {
  Session();

  const pid_t pid;
  Settings settings;
  const Chain chain;  // as the settings have it, before the ledger is asked
  // Without a policy no handler runs, and each call goes straight to the driver.
  const bool has_policy;
  Log log;
  Lazy<Accounts> accounts;
  Books books;
};

inline constinit Lazy<Session> the_session;

void announce(Session& started);

inline Session& session() { return the_session.get(announce); }
inline Books& books() { return session().books; }

}  // namespace gpuguard
