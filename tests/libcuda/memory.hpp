// Memory. A device address lies in a range that is mapped with no rights, so the host faults on it. The
// bytes are elsewhere, and only copies and kernels are told where.
#pragma once
#include "streams.hpp"

enum class Kind { DEVICE, POOLED, VIRTUAL, IMPORTED, MANAGED, HOST_ALLOCATED, HOST_REGISTERED };

// The type of shareable handle that is a file descriptor.
constexpr int AS_DESCRIPTOR = 1;

struct Pool {
    int handle_types = 0, gpu = 0;
    bool is_exported = false, is_imported = false, is_accessible = false;
};
static Pool default_pool;

struct Allocation {
    Kind kind;
    Address address;
    size_t len;
    char *bytes;
    Context *context;
    // The host's GPU that holds it.
    int gpu;
    unsigned long id = 0;
    // The file behind device memory: its pages, then one page that lists the importing processes.
    int file = -1;
    int opened = 1;
    bool syncs_memops = false;
    // Of imported memory: who exported it, and at what address.
    std::pair<pid_t, Address> origin = {};
    // Of virtual memory: whether it was created for GPUDirect RDMA.
    bool is_rdma_capable = false;
    // Of virtual memory: where each of its physical allocations is mapped.
    std::vector<Address> piece_starts = {};
    // Of pooled memory, be it imported or not.
    Pool *pool = nullptr;

    bool has_context() const { return !pool && kind != Kind::VIRTUAL; }
    bool allows_rdma() const { return kind == Kind::DEVICE || is_rdma_capable; }
    bool is_host() const { return kind == Kind::HOST_ALLOCATED || kind == Kind::HOST_REGISTERED; }
    bool holds(Address start, size_t count) const {
        return start >= address && start - address <= len && count <= len - (start - address);
    }
};

constexpr size_t PAGE = 4096, ARENA_BYTES = 1ull << 34, MAX_IMPORTERS = PAGE / sizeof(pid_t);
// An application's kernel has plain pointers to the bytes, so this much on each side of them is mapped with no rights.
constexpr size_t GUARD = 1 << 20;
constexpr char FILL_BYTE = char(0xA5);
static const Address arena =
    Address(mmap(nullptr, ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
// The key is the address that the device uses.
FOREVER(allocations, std::map<Address, Allocation>);
// Changes whenever an allocation goes, so that kernels know when to look again.
static std::atomic<unsigned long> removals;

static size_t whole_pages(size_t len) { return (len + PAGE - 1) / PAGE * PAGE; }
static size_t mapped_len(size_t len) { return GUARD + whole_pages(len) + GUARD + PAGE; }
static bool in_arena(Address address) { return address - arena < ARENA_BYTES; }

static std::atomic<pid_t> *importers(const Allocation &allocation) {
    return reinterpret_cast<std::atomic<pid_t> *>(allocation.bytes + whole_pages(allocation.len) + GUARD);
}

// Whether the rest of the allocation's last page is as it was made.
static bool has_clean_tail(const Allocation &allocation) {
    if (allocation.kind == Kind::HOST_REGISTERED) return true;
    const char *bytes = allocation.bytes;
    return std::all_of(bytes + allocation.len, bytes + whole_pages(allocation.len), [](char byte) { return byte == FILL_BYTE; });
}

static Allocation *find_allocation(Address address) {
    auto after = allocations.upper_bound(address);
    return after != allocations.begin() && (--after)->second.holds(address, 1) ? &after->second : nullptr;
}

static Allocation *find_registration(Address host, size_t len) {
    for (auto &[_, known] : allocations) {
        const Address start = Address(known.bytes);
        if (known.is_host() && host < start + known.len && start < host + len) return &known;
    }
    return nullptr;
}

// The lowest free address, so that one which was just freed comes back at once. Like the driver's, it is a
// multiple of 256 and need not start a page. A gap catches overruns.
static Address free_address(size_t len) {
    const size_t alignment = len >= 1 << 20 ? PAGE : 256;
    const auto after = [&](Address end) { return (end + 256 + alignment - 1) / alignment * alignment; };
    Address address = after(arena);
    for (auto &[start, known] : allocations) {
        if (in_arena(start) && start < address + len + 256) address = std::max(address, after(start + known.len));
    }
    return address;
}

static const char *counter_of(const Allocation &allocation) {
    return allocation.is_host() ? "pinned bytes" : allocation.kind == Kind::IMPORTED ? "imported bytes" : "device bytes";
}

static Address add_allocation(Allocation allocation) {
    allocation.id = ++counters["allocations made"];
    counters[counter_of(allocation)] += allocation.len;
    allocations.emplace(allocation.address, allocation);
    return allocation.address;
}

static void remove_allocation(const Allocation &allocation) {
    counters[counter_of(allocation)] -= allocation.len;
    if (allocation.kind != Kind::HOST_REGISTERED) munmap(allocation.bytes - GUARD, mapped_len(allocation.len));
    if (allocation.file >= 0) close(allocation.file);
    removals++;
    allocations.erase(Address(allocation.address));
}

static char *map_file(int file, size_t len) {
    void *range = mmap(nullptr, mapped_len(len), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    char *bytes = static_cast<char *>(range) + GUARD;
    const auto map = [&](char *start, size_t count, size_t offset) {
        return mmap(start, count, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, offset) != MAP_FAILED;
    };
    const size_t pages = whole_pages(len);
    if (range == MAP_FAILED || !map(bytes, pages, 0) || !map(bytes + pages + GUARD, PAGE, pages)) {
        undefined_behaviour("the stand-in cannot map memory");
    }
    return bytes;
}

static Result allocate(Address *address, size_t len, Kind kind, Context *context) {
    if (len == 0) return INVALID_VALUE;
    if (len > DEVICE_BYTES - counters["device bytes"]) return OUT_OF_MEMORY;
    const int file = memfd_create("stand-in-gpu", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, whole_pages(len) + PAGE)) return OUT_OF_MEMORY;
    char *bytes = map_file(file, len);
    // Nothing promises that new memory is zero.
    memset(bytes, FILL_BYTE, whole_pages(len));
    const bool host_may_touch = kind == Kind::MANAGED || kind == Kind::HOST_ALLOCATED;
    const Address start = host_may_touch ? Address(bytes) : free_address(len);
    *address = add_allocation({kind, start, len, bytes, context, visible[context->device], 0, file});
    return SUCCESS;
}

static Allocation *starting_at(Address address, std::initializer_list<Kind> kinds) {
    auto found = allocations.find(address);
    return found != allocations.end() && std::ranges::count(kinds, found->second.kind) ? &found->second : nullptr;
}

API Result cuMemAlloc_v2(Address *address, size_t len) {
    ENTER_CONTEXT();
    TRY(unsafe_call());
    block_on_device(lock, context);
    return allocate(address, len, Kind::DEVICE, context);
}

API Result cuMemAllocManaged(Address *address, size_t len, unsigned) {
    ENTER_CONTEXT();
    return allocate(address, len, Kind::MANAGED, context);
}

API Result cuMemAllocAsync(Address *address, size_t len, Stream *handle) {
    ENTER_STREAM(handle);
    *address = 0;
    if (!len) return SUCCESS;
    TRY(allocate(address, len, Kind::POOLED, context));
    allocations.at(*address).pool = &default_pool;
    return SUCCESS;
}

static void replace_importer(const Allocation &allocation, pid_t old, pid_t next) {
    for (size_t slot = 0; slot < MAX_IMPORTERS; slot++) {
        pid_t expected = old;
        if (importers(allocation)[slot].compare_exchange_strong(expected, next)) return;
    }
}

static void free_own(const Allocation &allocation) {
    for (size_t slot = 0; slot < MAX_IMPORTERS; slot++) {
        const pid_t importer = importers(allocation)[slot];
        if (importer && access(("/proc/" + std::to_string(importer) + "/exe").c_str(), F_OK) == 0) {
            undefined_behaviour("memory was freed while another process has it open");
        }
    }
    remove_allocation(allocation);
}

API Result cuMemFree_v2(Address address) {
    ENTER_CONTEXT();
    TRY(unsafe_call());
    block_on_device(lock, context);
    if (const Allocation *imported = starting_at(address, {Kind::IMPORTED}); imported && imported->pool) {
        replace_importer(*imported, getpid(), 0);
        remove_allocation(*imported);
        return SUCCESS;
    }
    const Allocation *allocation = starting_at(address, {Kind::DEVICE, Kind::POOLED, Kind::MANAGED});
    if (!allocation) return INVALID_VALUE;
    free_own(*allocation);
    return SUCCESS;
}

API Result cuMemFreeAsync(Address address, Stream *handle) {
    ENTER_STREAM(handle);
    if (!address) return SUCCESS;
    if (!starting_at(address, {Kind::POOLED})) undefined_behaviour("a stream freed memory that it did not allocate");
    enqueue(stream, [address] {
        Lock lock(driver_lock);
        free_own(allocations.at(address));
        return SUCCESS;
    });
    return SUCCESS;
}

API Result cuMemGetInfo_v2(size_t *free, size_t *total) {
    ENTER_CONTEXT();
    *total = DEVICE_BYTES;
    *free = DEVICE_BYTES - counters["device bytes"];
    return SUCCESS;
}

API Result cuMemHostAlloc(Address *host, size_t len, unsigned) {
    ENTER_CONTEXT();
    TRY(unsafe_call());
    block_on_device(lock, context);
    return allocate(host, len, Kind::HOST_ALLOCATED, context);
}

API Result cuMemFreeHost(Address host) {
    ENTER_CONTEXT();
    TRY(unsafe_call());
    block_on_device(lock, context);
    const Allocation *allocation = starting_at(host, {Kind::HOST_ALLOCATED});
    if (!allocation) return INVALID_VALUE;
    remove_allocation(*allocation);
    return SUCCESS;
}

// Not every device can use the host's own pointer to registered memory, so this one cannot.
API Result cuMemHostRegister_v2(char *host, size_t len, unsigned) {
    ENTER_CONTEXT();
    if (!host || !len || in_arena(Address(host))) return INVALID_VALUE;
    if (find_registration(Address(host), len)) return HOST_MEMORY_ALREADY_REGISTERED;
    const Address address = free_address(len + 256) + Address(host) % 256;
    add_allocation({Kind::HOST_REGISTERED, address, len, host, context, -1});
    return SUCCESS;
}

API Result cuMemHostUnregister(char *host) {
    ENTER_CONTEXT();
    TRY(unsafe_call());
    block_on_device(lock, context);
    const Allocation *known = find_registration(Address(host), 1);
    if (!known || known->kind != Kind::HOST_REGISTERED || known->bytes != host) return HOST_MEMORY_NOT_REGISTERED;
    if (msync(host - Address(host) % PAGE, known->len, MS_ASYNC)) {
        undefined_behaviour("host memory was unmapped while it was registered");
    }
    remove_allocation(*known);
    return SUCCESS;
}

API Result cuMemHostGetDevicePointer_v2(Address *address, char *host, unsigned flags) {
    ENTER_CONTEXT();
    const Allocation *known = find_registration(Address(host), 1);
    if (!known || flags) return INVALID_VALUE;
    *address = known->address + (host - known->bytes);
    return SUCCESS;
}

// Needs no current context, and describes memory that it does not know with zeroes.
API Result cuPointerGetAttributes(unsigned count, const int *attributes, void **values, Address address) {
    ENTER();
    TRY(check_device(0));
    const Allocation *known = find_allocation(address);
    if (!known) known = find_registration(address, 1);
    for (unsigned index = 0; index < count; index++) {
        const auto narrow = [&](int value) { *static_cast<int *>(values[index]) = value; };
        const auto wide = [&](Address value) { *static_cast<Address *>(values[index]) = value; };
        switch (attributes[index]) {
        // CONTEXT
        case 1: wide(known && known->has_context() ? Address(known->context) : 0); break;
        case 2: narrow(!known ? 0 : known->is_host() ? 1 : 2); break;   // MEMORY_TYPE
        case 8: narrow(known && known->kind == Kind::MANAGED); break;   // IS_MANAGED
        case 9: narrow(known ? known->context->device : -2); break;     // DEVICE_ORDINAL
        // IS_LEGACY_CUDA_IPC_CAPABLE: UCX's source reports drivers that deny it even for `cuMemAlloc`.
        case 10: narrow(false); break;
        default: undefined_behaviour("a pointer attribute that the stand-in does not model");
        }
    }
    return SUCCESS;
}

API Result cuPointerGetAttribute(int *value, int attribute, Address address) {
    ENTER();
    const Allocation *known = find_allocation(address);
    if (!known) return INVALID_VALUE;
    if (attribute == 6 && !known->has_context()) return NOT_SUPPORTED;
    if (attribute == 6) *value = known->syncs_memops;           // SYNC_MEMOPS
    else if (attribute == 15) *value = known->allows_rdma();    // IS_GPU_DIRECT_RDMA_CAPABLE
    else if (attribute == 17) *reinterpret_cast<Pool **>(value) = known->pool; // MEMPOOL_HANDLE
    else undefined_behaviour("a pointer attribute that the stand-in does not model");
    return SUCCESS;
}

API Result cuMemGetAddressRange_v2(Address *start, size_t *len, Address address) {
    ENTER_CONTEXT();
    const Allocation *known = find_allocation(address);
    if (!known) return NOT_FOUND;
    *start = known->address;
    Address end = known->address + known->len;
    for (const Address piece : known->piece_starts) piece <= address ? *start = piece : end = std::min(end, piece);
    *len = end - *start;
    return SUCCESS;
}

API Result cuPointerSetAttribute(const int *value, int attribute, Address address) {
    ENTER_CONTEXT();
    Allocation *known = find_allocation(address);
    if (!known || attribute != 6) return INVALID_VALUE; // Only SYNC_MEMOPS can be set.
    // The driver refuses this for memory from the virtual memory calls, and may for a pool's.
    if (!known->has_context()) return NOT_SUPPORTED;
    known->syncs_memops = *value;
    return SUCCESS;
}
