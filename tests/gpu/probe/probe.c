// Tries each assumption that Farside and the stand-in make about the driver, and prints it beside what happens.
// usage: probe KERNELS_PTX
//
// Farside needs some of them to hold, and the probe fails if one does not. The others are the worst that Farside
// allows for, so a driver that differs is only reported. Each check has a process of its own.
#include <sys/wait.h>

#include "driver.h"

static IpcHandle foreign;
static u64 mapping;

static int copy_and_wait(void) {
    return cuMemcpyAsync(memory + 64, (u64)(words + 8), 8, other_stream) ?: cuStreamSynchronize(other_stream);
}
static int launch_and_wait(void) { return launch_add(other_stream) ?: cuStreamSynchronize(other_stream); }
static int copy_and_poll(void) {
    void *event;
    int result = cuEventCreate(&event, 2) ?: cuMemcpyAsync(memory + 64, memory + 4096, 8, other_stream) ?:
                 cuEventRecord(event, other_stream);
    if (result) return result;
    while ((result = cuEventQuery(event)) == NOT_READY) usleep(50);
    return result;
}
static int create_stream(void) { return cuStreamCreate(&(void *){0}, 1); }
static int allocate(void) { return cuMemAlloc_v2(&(u64){0}, SEGMENT); }
static int allocate_pinned(void) { return cuMemHostAlloc(&(void *){0}, SEGMENT, 3); }
static int free_memory(void) { return cuMemFree_v2(mapping); }
static int free_pinned(void) { return cuMemFreeHost((void *)mapping); }
static int export_memory(void) { return cuIpcGetMemHandle(&(IpcHandle){0}, memory); }
static int open_handle(void) { return cuIpcOpenMemHandle_v2(&mapping, foreign, 1); }
static int close_handle(void) { return cuIpcCloseMemHandle(mapping); }
static int load_module(void) {
    void *module;
    return cuModuleLoadData(&module, ptx) ?: cuModuleGetFunction(&(void *){0}, module, "add");
}
static int set_sync_memops(void) { return cuPointerSetAttribute(&(int){1}, SYNC_MEMOPS, memory); }
static int copy_on_device(void) { return cuMemcpy(memory, memory + 4096, 8); }
static int wait_for_default_stream(void) { return cuStreamSynchronize(NULL); }

static volatile int launches;
static int fill_queue(void) {
    int result = 0;
    while (!result && launches < 100000) result = launch_add(held_stream), launches++;
    return result;
}

static u64 attribute(int which, u64 address) {
    u64 value = 0;
    MUST(cuPointerGetAttributes(1, &which, (void *[]){&value}, address));
    return value;
}
static int ask_attribute(void) { return attribute(MEMORY_TYPE, memory) != 2; }

// Opens the GPU, beside another process that exports an allocation as `foreign` and ends with this one.
static void open_with_exporter(void) {
    int handles[2], exit_pipe[2];
    if (pipe(handles) || pipe(exit_pipe)) observe("no pipe could be made");
    if (!fork()) {
        close(exit_pipe[1]);
        if (!freopen("/dev/null", "w", stdout)) _exit(1);
        open_gpu();
        MUST(cuIpcGetMemHandle(&foreign, memory));
        _exit(write(handles[1], &foreign, sizeof foreign) < 0 || read(exit_pipe[0], &foreign, 1));
    }
    close(handles[1]);
    if (read(handles[0], &foreign, sizeof foreign) != sizeof foreign) observe("the other process could not export");
    open_gpu();
}

#define BLOCKS "waits, and stops other threads"
typedef int (*DriverCall)(void);

static const char *behind_a_kernel(DriverCall call) {
    call == open_handle || call == close_handle ? open_with_exporter() : open_gpu();
    if (call == close_handle) MUST(open_handle());
    if (call == free_memory) MUST(cuMemAlloc_v2(&mapping, SEGMENT));
    if (call == free_pinned) MUST(cuMemHostAlloc(&mapping, SEGMENT, 3));
    hold(held_stream);
    return on_a_thread(call) ?: on_a_thread(copy_and_wait) ? "waits" : BLOCKS;
}

static const char *behind_the_default_stream(DriverCall call) {
    open_gpu();
    hold(NULL);
    return on_a_thread(call) ?: "waits";
}

static const char *with_sync_memops(DriverCall call) {
    open_gpu();
    MUST(set_sync_memops());
    int is_set = 0;
    MUST(cuPointerGetAttribute(&is_set, SYNC_MEMOPS, memory + 4096));
    if (!is_set) return "the attribute does not read back";
    hold(NULL);
    return on_a_thread(call) ?: "waits";
}

static const char *queue_depth(DriverCall unused) {
    static char text[40];
    open_gpu();
    hold(held_stream);
    on_a_thread(fill_queue);
    snprintf(text, sizeof text, "%d launches", launches);
    return launches >= 1000 && launches <= 1100 ? "about 1,024 launches" : text;
}

// It makes the one query that Farside makes of every buffer.
static const char *describe(u64 address) {
    static char text[80];
    const char *types[] = {"unknown", "host", "array", "device"};
    u64 type = 0, owner = 0, ordinal = 0, is_managed = 0;
    MUST(cuPointerGetAttributes(4, (int[]){MEMORY_TYPE, CONTEXT, ORDINAL, IS_MANAGED},
                                (void *[]){&type, &owner, &ordinal, &is_managed}, address));
    snprintf(text, sizeof text, "%s, %s context%s", types[type == 2 ? 3 : type == 1 ? 1 : type ? 2 : 0],
             owner ? "a" : "no", is_managed ? ", managed" : "");
    return text;
}
static const char *of_device_memory(DriverCall unused) { return open_gpu(), describe(memory + 4099); }
static const char *of_pageable_memory(DriverCall unused) { return open_gpu(), describe((u64)ptx); }
static const char *of_pinned_memory(DriverCall unused) { return open_gpu(), describe((u64)words); }
static const char *of_pooled_memory(DriverCall unused) {
    open_gpu();
    MUST(cuMemAllocAsync(&mapping, 256, other_stream));
    return describe(mapping);
}
static const char *of_virtual_memory(DriverCall unused) {
    // Pinned memory on GPU 0, which may read and write it.
    const int properties[8] = {1, 0, 1, 0}, access[3] = {1, 0, 3};
    u64 physical;
    open_gpu();
    MUST(cuMemAddressReserve(&mapping, SEGMENT, 0, 0, 0));
    MUST(cuMemCreate(&physical, SEGMENT, properties, 0));
    MUST(cuMemMap(mapping, SEGMENT, 0, physical, 0));
    MUST(cuMemSetAccess(mapping, SEGMENT, access, 1));
    return describe(mapping);
}
static const char *of_managed_memory(DriverCall unused) {
    if (getenv("GPU_TESTS_NO_MANAGED_MEMORY")) return "not offered";
    open_gpu();
    MUST(cuMemAllocManaged(&mapping, 256, 1));
    return describe(mapping);
}
static const char *before_the_driver_starts(DriverCall unused) {
    return name_of(cuPointerGetAttributes(1, &(int){MEMORY_TYPE}, (void *[]){&mapping}, (u64)ptx));
}
static const char *with_no_context(DriverCall unused) {
    open_gpu();
    MUST(cuCtxSetCurrent(NULL));
    return describe(memory);
}
static const char *start_of_allocation(DriverCall unused) {
    open_gpu();
    MUST(cuMemGetAddressRange_v2(&mapping, &(size_t){0}, memory + 4099));
    return mapping == memory ? "yes" : "no";
}

static const char *own_handle(DriverCall unused) {
    open_gpu();
    MUST(cuIpcGetMemHandle(&foreign, memory));
    return open_handle() ? "is refused" : "succeeds";
}
static const char *handle_opened_twice(DriverCall unused) {
    open_with_exporter();
    MUST(open_handle());
    MUST(open_handle());
    MUST(close_handle());
    memory = mapping;
    return name_of(launch_and_wait());
}
static const char *copy_from_a_mapping_to_a_pool(DriverCall unused) {
    u64 pooled;
    open_with_exporter();
    MUST(open_handle());
    MUST(cuMemAllocAsync(&pooled, 4096, other_stream));
    return name_of(cuMemcpyAsync(pooled, mapping, 4096, other_stream) ?: cuStreamSynchronize(other_stream));
}
static const char *handle_of_a_new_allocation(DriverCall unused) {
    IpcHandle next;
    open_gpu();
    MUST(cuIpcGetMemHandle(&foreign, memory));
    MUST(cuMemFree_v2(memory));
    MUST(cuMemAlloc_v2(&memory, SEGMENT));
    MUST(cuIpcGetMemHandle(&next, memory));
    return memcmp(&next, &foreign, sizeof next) ? "differs" : "is the same";
}
static const char *handle_of_the_same_allocation(DriverCall unused) {
    IpcHandle next = {0};
    open_gpu();
    MUST(cuIpcGetMemHandle(&foreign, memory));
    MUST(cuIpcGetMemHandle(&next, memory));
    return memcmp(&next, &foreign, sizeof next) ? "differs" : "is the same";
}

static const char *wait_for_a_value(DriverCall other_work) {
    int is_offered;
    open_gpu();
    MUST(cuDeviceGetAttribute(&is_offered, 122, 0));
    if (!is_offered) return "not offered";
    MUST(cuStreamWriteValue64_v2(held_stream, (u64)(words + 1), 1, 0));
    MUST(cuStreamWaitValue64_v2(held_stream, (u64)words, 5, 0));
    MUST(cuStreamWriteValue64_v2(held_stream, (u64)(words + 2), 1, 0));
    if (!becomes_set(words + 1)) return "the write before the wait is not seen";
    if (other_work) return on_a_thread(other_work) ?: "waits";
    usleep(50000);
    if (words[2]) return "the stream is not held";
    words[0] = 1ull << 62;
    return becomes_set(words + 2) ? "yes" : "no";
}

static int relaxed_copy(void) { return cuThreadExchangeStreamCaptureMode(&(int){2}) ?: copy_and_wait(); }
static const char *during_a_capture(DriverCall call) {
    open_gpu();
    MUST(cuStreamBeginCapture_v2(held_stream, 0));
    const char *observed = on_a_thread(call) ?: "waits";
    int status;
    MUST(cuStreamIsCapturing(held_stream, &status));
    return status == 1 ? observed : "ends the capture";
}

static const char *id_after_a_reset(DriverCall unused) {
    u64 before, after;
    open_gpu();
    MUST(cuCtxGetId(context, &before));
    // The reset unmaps them.
    words = NULL;
    MUST(cuDevicePrimaryCtxReset_v2(0));
    if (!cuCtxGetId(context, &after) && after == before) return "is the same";
    MUST(cuDevicePrimaryCtxRetain(&context, 0));
    MUST(cuCtxGetId(context, &after));
    return after == before ? "is the same once retained" : "differs";
}

#include "kernels.h"

enum Need { ALLOWED_FOR, NEEDED };
static const struct Check {
    enum Need need;
    const char *what, *assumed, *(*run)(DriverCall);
    DriverCall call;
} *current, checks[] = {
    {NEEDED, "behind a kernel: a copy on another stream", "succeeds", behind_a_kernel, copy_and_wait},
    {NEEDED, "behind a kernel: a kernel on another stream", "succeeds", behind_a_kernel, launch_and_wait},
    {NEEDED, "behind a kernel: a copy that is only polled", "succeeds", behind_a_kernel, copy_and_poll},
    {NEEDED, "behind a kernel: cuStreamCreate", "succeeds", behind_a_kernel, create_stream},
    {NEEDED, "behind a kernel: cuPointerGetAttributes", "succeeds", behind_a_kernel, ask_attribute},
    {NEEDED, "behind a kernel: cuIpcGetMemHandle", "succeeds", behind_a_kernel, export_memory},
    {ALLOWED_FOR, "behind a kernel: cuMemAlloc", BLOCKS, behind_a_kernel, allocate},
    {ALLOWED_FOR, "behind a kernel: cuMemHostAlloc", BLOCKS, behind_a_kernel, allocate_pinned},
    {ALLOWED_FOR, "behind a kernel: cuMemFree", BLOCKS, behind_a_kernel, free_memory},
    {ALLOWED_FOR, "behind a kernel: cuMemFreeHost", BLOCKS, behind_a_kernel, free_pinned},
    {ALLOWED_FOR, "behind a kernel: a module's load", BLOCKS, behind_a_kernel, load_module},
    {ALLOWED_FOR, "behind a kernel: cuIpcOpenMemHandle", BLOCKS, behind_a_kernel, open_handle},
    {ALLOWED_FOR, "behind a kernel: cuIpcCloseMemHandle", BLOCKS, behind_a_kernel, close_handle},
    {ALLOWED_FOR, "behind a kernel: a launch into a full queue", BLOCKS, behind_a_kernel, fill_queue},
    {ALLOWED_FOR, "a stream's queue holds", "about 1,024 launches", queue_depth},
    {NEEDED, "default stream held: a copy on another", "succeeds", behind_the_default_stream, copy_and_wait},
    {NEEDED, "default stream held: synchronising it", "waits", behind_the_default_stream, wait_for_default_stream},
    {ALLOWED_FOR, "default stream held: cuMemcpy on the GPU", "succeeds", behind_the_default_stream, copy_on_device},
    {NEEDED, "the same with SYNC_MEMOPS", "waits", with_sync_memops, copy_on_device},
    {NEEDED, "with SYNC_MEMOPS: a copy on another stream", "succeeds", with_sync_memops, copy_and_wait},
    {NEEDED, "pointer: inside cuMemAlloc", "device, a context", of_device_memory},
    {NEEDED, "pointer: the same with no current context", "device, a context", with_no_context},
    {NEEDED, "pointer: pageable", "unknown, no context", of_pageable_memory},
    {ALLOWED_FOR, "pointer: pinned", "host, a context", of_pinned_memory},
    {ALLOWED_FOR, "pointer: pooled", "device, no context", of_pooled_memory},
    {ALLOWED_FOR, "pointer: virtual", "device, no context", of_virtual_memory},
    {NEEDED, "pointer: managed", "device, a context, managed", of_managed_memory},
    {ALLOWED_FOR, "pointer: before cuInit", "CUDA_ERROR_NOT_INITIALIZED", before_the_driver_starts},
    {NEEDED, "pointer: its allocation's start is found", "yes", start_of_allocation},
    {ALLOWED_FOR, "IPC: opening a process's own handle", "is refused", own_handle},
    {NEEDED, "IPC: a kernel after two opens and a close", "succeeds", handle_opened_twice},
    {NEEDED, "IPC: a copy from a mapping to pooled memory", "succeeds", copy_from_a_mapping_to_a_pool},
    {NEEDED, "IPC: the handle after a free and an allocation", "differs", handle_of_a_new_allocation},
    {NEEDED, "IPC: a second handle of one allocation", "is the same", handle_of_the_same_allocation},
    {NEEDED, "cuStreamWaitValue64: a host's store ends it", "yes", wait_for_a_value},
    {NEEDED, "cuStreamWaitValue64: a kernel on another stream", "succeeds", wait_for_a_value, launch_and_wait},
    {ALLOWED_FOR, "global capture: another thread synchronises", "ends the capture", during_a_capture, copy_and_wait},
    {NEEDED, "global capture: the same in the relaxed mode", "succeeds", during_a_capture, relaxed_copy},
    {NEEDED, "relaxed capture: a copy on another stream", "succeeds", during_own_capture, copy_and_wait},
    {NEEDED, "relaxed capture: cuMemAlloc", "succeeds", during_own_capture, allocate},
    {NEEDED, "relaxed capture: cuIpcOpenMemHandle", "succeeds", during_own_capture, open_handle},
    {ALLOWED_FOR, "relaxed capture: a query of its stream", "ends the capture", during_own_capture, query_held_stream},
    {ALLOWED_FOR, "relaxed capture: a wait for an earlier event", "ends the capture", during_own_capture, wait_for_event},
    {NEEDED, "a graph's launches: in order, same arguments", "yes", replays},
    {NEEDED, "behind a kernel: a graph's launch", "succeeds", behind_a_kernel_with_a_graph, launch_graph},
    {ALLOWED_FOR, "behind a kernel: cuGraphInstantiate", BLOCKS, behind_a_kernel_with_a_graph, instantiate},
    {NEEDED, "a running kernel and the host pass data", "yes", echoes},
    {NEEDED, "lanes of a warp wait for each other", "yes", waits_in_a_warp},
    {NEEDED, "the blocks of a cooperative launch run at once", "yes", blocks_at_once},
    {NEEDED, "behind a cooperative kernel: a copy", "succeeds", behind_a_cooperative_kernel, copy_and_wait},
    {NEEDED, "the context's id after a reset", "differs", id_after_a_reset},
};

enum { AGREES, DIFFERS, BREAKS };

static int print_row(const char *observed) {
    // Farside does without what a device does not offer.
    const bool is_needed = current->need == NEEDED && strcmp(observed, "not offered");
    const int result = !strcmp(observed, current->assumed) ? AGREES : is_needed ? BREAKS : DIFFERS;
    printf("%-8s %-49s %-31s %s\n", (const char *[]){"agrees", "differs", "BREAKS"}[result], current->what,
           current->assumed, observed);
    fflush(stdout);
    return result;
}

static void observe(const char *observed) {
    if (words) words[0] = 1ull << 62;
    _exit(print_row(observed));
}

static int name_the_gpu(void) {
    char name[100];
    int version, count, result = cuInit(0) ?: cuDriverGetVersion(&version) ?: cuDeviceGetCount(&count) ?:
                                 cuDeviceGetName(name, sizeof name, 0);
    if (result) printf("the driver gave %s\n", name_of(result));
    else printf("%s, one of %d, with a driver for CUDA %d.%d\n", name, count, version / 1000, version % 1000 / 10);
    fflush(stdout);
    return result != 0;
}

int main(int count, char **arguments) {
    FILE *file = count == 2 ? fopen(arguments[1], "r") : NULL;
    if (!file || !fread(ptx, 1, sizeof ptx - 1, file)) return fputs("usage: probe KERNELS_PTX\n", stderr), 2;
    int status, results[3] = {0};
    if (!fork()) _exit(name_the_gpu());
    if (wait(&status) < 0 || status) return 1;

    printf("%-8s %-49s %-31s %s\n", "", "", "assumed", "observed");
    fflush(stdout);
    for (current = checks; current < checks + sizeof checks / sizeof *checks; current++) {
        // A busy host must not make a call seem to wait.
        wait_limit_ms = strstr(current->assumed, "waits") || current->run == queue_depth ? 400 : 5000;
        if (!fork()) alarm(30), observe(current->run(current->call));
        wait(&status);
        results[WIFEXITED(status) && WEXITSTATUS(status) <= BREAKS ? WEXITSTATUS(status)
                 : print_row(WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "the process failed")]++;
    }
    printf("%d agree, %d differ, %d break Farside\n", results[AGREES], results[DIFFERS], results[BREAKS]);
    return results[BREAKS] != 0;
}
