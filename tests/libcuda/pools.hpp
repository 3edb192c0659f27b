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

// By the exporter and its handle.
FOREVER(imported_pools, std::map<std::pair<pid_t, Pool *>, Pool>);

// The pool stays, since its allocations may.
API Result cuMemPoolDestroy(Pool *pool) {
    ENTER();
    if (pool == &default_pool) return INVALID_VALUE;
    const auto is_in_pool = [&](const auto &known) { return known.second.pool == pool; };
    if (pool->is_imported && std::ranges::any_of(allocations, is_in_pool)) return INVALID_VALUE;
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
    const std::pair name = {getpid(), pool};
    *descriptor = memfd_create("stand-in-pool", 0);
    pool->is_exported = true;
    return write(*descriptor, &name, sizeof name) < 0 || write(*descriptor, pool, sizeof *pool) < 0 ? OUT_OF_MEMORY : SUCCESS;
}

API Result cuMemPoolExportPointer(IpcHandle *handle, Address address) {
    ENTER();
    const Allocation *known = starting_at(address, {Kind::POOLED});
    if (!known || !known->pool->is_exported) return INVALID_VALUE;
    *handle = handle_of(*known);
    return SUCCESS;
}

// A second import gives the same handle, with another reference.
API Result cuMemPoolImportFromShareableHandle(Pool **pool, long descriptor, int type, Address flags) {
    ENTER();
    std::pair<pid_t, Pool *> name;
    Pool theirs;
    if (type != AS_DESCRIPTOR || flags || pread(descriptor, &name, sizeof name, 0) != sizeof name) return INVALID_VALUE;
    if (pread(descriptor, &theirs, sizeof theirs, sizeof name) != sizeof theirs) return INVALID_VALUE;
    if (!std::ranges::count(visible, theirs.gpu)) return INVALID_DEVICE;
    *pool = &imported_pools.try_emplace(name, Pool{.gpu = theirs.gpu, .is_imported = true}).first->second;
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

// A second import gives the same address, and is not counted: the first free unmaps it.
API Result cuMemPoolImportPointer(Address *address, Pool *pool, const IpcHandle *handle) {
    ENTER_CONTEXT();
    block_on_device(lock, context);
    if (!pool->is_imported) return INVALID_VALUE;
    if (!pool->is_accessible) undefined_behaviour("memory was imported from a pool that no GPU may access");
    for (auto &[_, known] : allocations) {
        if (known.pool == pool && inode_of(known.file) == handle->inode) return *address = known.address, SUCCESS;
    }
    TRY(map_handle(address, *handle, context));
    allocations.at(*address).pool = pool;
    return SUCCESS;
}
