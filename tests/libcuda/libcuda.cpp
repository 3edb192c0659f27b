// A strict stand-in for NVIDIA's libcuda.so, written from the driver API reference. It exists to catch
// mistakes, not to be fast: where the reference leaves the driver a choice, it takes the least convenient
// one, and where behaviour is undefined it says why and aborts. docs/testing.md lists what it models.
//
// It is one translation unit, so that it builds in a few seconds.
#include "adapter.hpp"
#include "capture.hpp"
#include "contexts.hpp"
#include "copies.hpp"
#include "events.hpp"
#include "ipc.hpp"
#include "memory.hpp"
#include "modules.hpp"
#include "pools.hpp"
#include "reset.hpp"
#include "streams.hpp"
#include "values.hpp"
#include "virtual_memory.hpp"
