// Sharing device memory between processes.
#pragma once
#include "memory.hpp"

struct IpcHandle {
    pid_t exporter;
    int file, gpu;
    ino_t inode;
    Address address;
    size_t len;
    char unused[24];
};
static_assert(sizeof(IpcHandle) == 64);

static ino_t inode_of(int file) {
    struct stat status;
    return fstat(file, &status) ? 0 : status.st_ino;
}

static IpcHandle handle_of(const Allocation &known) {
    return {getpid(), known.file, known.gpu, inode_of(known.file), known.address, known.len, {}};
}

static Result map_handle(Address *address, const IpcHandle &handle, Context *context) {
    const std::string path = "/proc/" + std::to_string(handle.exporter) + "/fd/" + std::to_string(handle.file);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0 || inode_of(file) != handle.inode) {
        if (file >= 0) close(file);
        return INVALID_HANDLE;
    }
    Allocation mapping = {Kind::IMPORTED, free_address(handle.len), handle.len, map_file(file, handle.len),
                          context, handle.gpu, 0, file};
    mapping.origin = {handle.exporter, handle.address};
    replace_importer(mapping, 0, getpid());
    *address = add_allocation(mapping);
    return SUCCESS;
}

// Only the start of memory from `cuMemAlloc` has a handle.
API Result cuIpcGetMemHandle(IpcHandle *handle, Address address) {
    ENTER_CONTEXT();
    const Allocation *known = starting_at(address, {Kind::DEVICE});
    if (!known) return INVALID_VALUE;
    *handle = handle_of(*known);
    return SUCCESS;
}

API Result cuIpcOpenMemHandle_v2(Address *address, IpcHandle handle, unsigned flags) {
    ENTER_CONTEXT();
    block_on_device(lock, context);
    if (flags != 1) return INVALID_VALUE; // LAZY_ENABLE_PEER_ACCESS
    if (handle.exporter == getpid()) return INVALID_CONTEXT;
    if (!std::ranges::count(visible, handle.gpu)) return INVALID_VALUE;
    if (handle.gpu != visible[context->device] && !can_access_peers()) return PEER_ACCESS_UNSUPPORTED;
    for (auto &[_, known] : allocations) {
        if (known.kind != Kind::IMPORTED || known.origin != std::pair(handle.exporter, handle.address)) continue;
        if (inode_of(known.file) != handle.inode) return ALREADY_MAPPED;
        if (known.context != context) return INVALID_CONTEXT;
        known.opened++;
        *address = known.address;
        return SUCCESS;
    }
    return map_handle(address, handle, context);
}

API Result cuIpcCloseMemHandle(Address address) {
    ENTER_CONTEXT();
    block_on_device(lock, context);
    Allocation *known = starting_at(address, {Kind::IMPORTED});
    if (!known || known->pool) return INVALID_VALUE;
    if (--known->opened > 0) return SUCCESS;
    replace_importer(*known, getpid(), 0);
    remove_allocation(*known);
    return SUCCESS;
}
