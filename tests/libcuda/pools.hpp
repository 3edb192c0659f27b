// Stream-ordered pools of the application's own, and sharing them between processes.
#pragma once
#include "ipc.hpp"

struct PoolProperties {
    int type, handle_types, location_type, device;
};

API Result cuMemPoolCreate(Pool **pool, const PoolProperties *properties) {
    ENTER();
    if (properties->type != 1 || properties->location_type != 1) return INVALID_VALUE;
    TRY(check_device(properties->device));
    *pool = new Pool{properties->handle_types, visible[properties->device]};
    counters["pools"]++;
    return SUCCESS;
}

// The pool stays, since its allocations may.
API Result cuMemPoolDestroy(Pool *pool) {
    ENTER();
    if (pool == &default_pool) return INVALID_VALUE;
    counters["pools"]--;
    return SUCCESS;
}

API Result cuMemAllocFromPoolAsync(Address *address, size_t len, Pool *pool, Stream *handle) {
    ENTER_STREAM(handle);
    if (pool->is_imported) return INVALID_VALUE;
    TRY(allocate(address, len, Kind::POOLED, context));
    allocations.at(*address).pool = pool;
    return SUCCESS;
}

API Result cuMemPoolExportToShareableHandle(int *descriptor, Pool *pool, int type, Address flags) {
    ENTER();
    if (type != AS_DESCRIPTOR || !(pool->handle_types & type) || flags) return INVALID_VALUE;
    *descriptor = memfd_create("stand-in-pool", MFD_CLOEXEC);
    pool->is_exported = true;
    return *descriptor < 0 || write(*descriptor, pool, sizeof *pool) < 0 ? OUT_OF_MEMORY : SUCCESS;
}

API Result cuMemPoolExportPointer(IpcHandle *handle, Address address) {
    ENTER();
    const Allocation *known = starting_at(address, {Kind::POOLED});
    if (!known || !known->pool->is_exported) return INVALID_VALUE;
    *handle = handle_of(*known);
    return SUCCESS;
}

API Result cuMemPoolImportFromShareableHandle(Pool **pool, long descriptor, int type, Address flags) {
    ENTER();
    Pool theirs;
    if (type != AS_DESCRIPTOR || flags || pread(descriptor, &theirs, sizeof theirs, 0) != sizeof theirs) return INVALID_VALUE;
    if (!std::ranges::count(visible, theirs.gpu)) return INVALID_DEVICE;
    *pool = new Pool{.gpu = theirs.gpu, .is_imported = true};
    counters["pools"]++;
    return SUCCESS;
}

// An imported pool does not inherit the exporter's access.
API Result cuMemPoolSetAccess(Pool *pool, const int (*access)[3], size_t count) {
    ENTER();
    if (count != 1 || (*access)[0] != 1 || (*access)[2] != 3) undefined_behaviour("access that the stand-in does not model");
    TRY(check_device((*access)[1]));
    if (visible[(*access)[1]] != pool->gpu && !can_access_peers()) return INVALID_DEVICE;
    pool->is_accessible = true;
    return SUCCESS;
}

API Result cuMemPoolImportPointer(Address *address, Pool *pool, const IpcHandle *handle) {
    ENTER_CONTEXT();
    block_on_device(lock, context);
    if (!pool->is_imported) return INVALID_VALUE;
    if (!pool->is_accessible) undefined_behaviour("memory was imported from a pool that no GPU may access");
    TRY(map_handle(address, *handle, context));
    allocations.at(*address).pool = pool;
    return SUCCESS;
}
