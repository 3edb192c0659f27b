// The virtual memory calls, and sharing their physical allocations as file descriptors.
#pragma once
#include "memory.hpp"

constexpr size_t GRANULARITY = 2 << 20;

struct AllocationProperties {
    int type, handle_types, location_type, device;
    void *windows_only;
    unsigned char compression, is_rdma_capable, unused[6];
};

// Its file holds the bytes, and after them the host's GPU that has them.
struct PhysicalMemory {
    int file, gpu;
    size_t len;
    int handle_types = 0;
    bool is_rdma_capable = false;
    // Its handles and its mappings.
    int references = 1;
};

// The length of each reserved range. They lie in the arena's upper half, which nothing else reaches.
FOREVER(reservations, std::map<Address, size_t>);
FOREVER(mappings, std::map<Address, PhysicalMemory *>);

static void release(PhysicalMemory *memory) {
    if (--memory->references > 0) return;
    close(memory->file);
    delete memory;
    counters["physical allocations"]--;
}

static PhysicalMemory *new_physical(PhysicalMemory memory) {
    counters["physical allocations"]++;
    return new PhysicalMemory(memory);
}

static auto mapping_at(Address address) {
    auto after = mappings.upper_bound(address);
    return after != mappings.begin() && (--after, address - after->first < after->second->len) ? after : mappings.end();
}

API Result cuMemAddressReserve(Address *address, size_t len, size_t, Address, Address flags) {
    ENTER();
    if (!len || len % GRANULARITY || flags) return INVALID_VALUE;
    static Address next = (arena + ARENA_BYTES / 2) / GRANULARITY * GRANULARITY;
    *address = std::exchange(next, next + len + GRANULARITY);
    reservations[*address] = len;
    counters["reservations"]++;
    return SUCCESS;
}

API Result cuMemAddressFree(Address address, size_t len) {
    ENTER();
    const auto range = reservations.find(address);
    if (range == reservations.end() || range->second != len) return INVALID_VALUE;
    if (mappings.lower_bound(address) != mappings.lower_bound(address + len)) return INVALID_VALUE;
    reservations.erase(range);
    counters["reservations"]--;
    return SUCCESS;
}

API Result cuMemCreate(PhysicalMemory **memory, size_t len, const AllocationProperties *properties, Address flags) {
    ENTER();
    if (!len || len % GRANULARITY || flags || properties->type != 1 || properties->location_type != 1) return INVALID_VALUE;
    TRY(check_device(properties->device));
    const int file = memfd_create("stand-in-gpu", MFD_CLOEXEC), gpu = visible[properties->device];
    // Nothing promises that new memory is zero.
    const std::string bytes(len, FILL_BYTE);
    if (file < 0 || write(file, bytes.data(), len) < 0 || write(file, &gpu, sizeof gpu) < 0) return OUT_OF_MEMORY;
    *memory = new_physical({file, gpu, len, properties->handle_types, properties->is_rdma_capable != 0});
    return SUCCESS;
}

API Result cuMemRelease(PhysicalMemory *memory) {
    ENTER();
    release(memory);
    return SUCCESS;
}

API Result cuMemMap(Address address, size_t len, size_t offset, PhysicalMemory *memory, Address flags) {
    ENTER();
    auto range = reservations.upper_bound(address);
    if (range == reservations.begin() || (--range, address + len > range->first + range->second)) return INVALID_VALUE;
    if (mapping_at(address) != mappings.end() || offset || flags) return INVALID_VALUE;
    if (len != memory->len) return NOT_SUPPORTED;
    mappings[address] = memory;
    memory->references++;
    return SUCCESS;
}

// Nothing can use a mapping before this. The mappings of one call become one allocation.
API Result cuMemSetAccess(Address address, size_t len, const void *, size_t) {
    ENTER_CONTEXT();
    block_on_device(lock, context);
    if (find_allocation(address)) undefined_behaviour("a change of access, which the stand-in does not model");
    for (Address next = address; next < address + len; next += mappings[next]->len) {
        if (!mappings.contains(next)) return INVALID_VALUE;
        if (mappings[next]->gpu != visible[context->device] && !can_access_peers()) return INVALID_DEVICE;
    }
    const PhysicalMemory &first = *mappings[address];
    Allocation whole = {Kind::VIRTUAL, address, len, map_file(first.file, len), context, first.gpu};
    for (Address next = address; next < address + len; next += mappings[next]->len) {
        mmap(whole.bytes + (next - address), mappings[next]->len, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             mappings[next]->file, 0);
        whole.piece_starts.push_back(next);
    }
    whole.file = fcntl(first.file, F_DUPFD_CLOEXEC, 0);
    whole.is_rdma_capable = first.is_rdma_capable;
    add_allocation(whole);
    return SUCCESS;
}

// It ends the access to the mapping's whole allocation.
API Result cuMemUnmap(Address address, size_t len) {
    ENTER_CONTEXT();
    block_on_device(lock, context);
    const auto mapping = mappings.find(address);
    if (mapping == mappings.end() || mapping->second->len != len) return INVALID_VALUE;
    if (const Allocation *whole = find_allocation(address)) remove_allocation(*whole);
    release(mapping->second);
    mappings.erase(mapping);
    return SUCCESS;
}

API Result cuMemRetainAllocationHandle(PhysicalMemory **memory, Address address) {
    ENTER();
    const auto mapping = mapping_at(address);
    if (mapping == mappings.end()) return INVALID_VALUE;
    (*memory = mapping->second)->references++;
    return SUCCESS;
}

API Result cuMemExportToShareableHandle(int *descriptor, PhysicalMemory *memory, int type, Address flags) {
    ENTER();
    if (type != AS_DESCRIPTOR || !(memory->handle_types & type) || flags) return INVALID_VALUE;
    return (*descriptor = dup(memory->file)) < 0 ? OUT_OF_MEMORY : SUCCESS;
}

API Result cuMemImportFromShareableHandle(PhysicalMemory **memory, long descriptor, int type) {
    ENTER();
    struct stat status;
    int gpu;
    if (type != AS_DESCRIPTOR || fstat(descriptor, &status) || status.st_size % GRANULARITY != sizeof gpu) return INVALID_VALUE;
    const size_t len = status.st_size - sizeof gpu;
    if (pread(descriptor, &gpu, sizeof gpu, len) < 0 || !std::ranges::count(visible, gpu)) return INVALID_DEVICE;
    *memory = new_physical({fcntl(descriptor, F_DUPFD_CLOEXEC, 0), gpu, len});
    return SUCCESS;
}
