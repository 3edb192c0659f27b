// Partitioned messages, generalised requests, MPI_Isendrecv and the flushes of buffered sends.
#include "case.h"
#include <pthread.h>

enum { ITEMS = 3 << 16 };

CASE(a_partition_arrives_before_the_others_are_ready, 2) {
    // The sender has six partitions with gaps, and the receiver three with other gaps.
    static int64_t data[3 * ITEMS];
    MPI_Datatype spaced;
    MPI_Request request;
    MPI_Status status;
    int flag, count, step = 2 + rank;
    MPI_Type_create_resized(I64, 0, 8 * step, &spaced);
    if (rank == 0) MPI_Psend_init(data, 6, ITEMS / 6, committed(&spaced), 1, 7, WORLD, NO_INFO, &request);
    else MPI_Precv_init(data, 3, ITEMS / 3, committed(&spaced), 0, 7, WORLD, NO_INFO, &request);
    EACH(round, 2) {
        EACH(i, 3 * ITEMS) data[i] = -1;
        MPI_Start(&request);
        if (rank == 0) {
            EACH(i, ITEMS) data[2 * i] = round + i;
            MPI_Pready_list(2, (int[]){3, 2}, request);
            MPI_Barrier(WORLD);
            MPI_Pready_range(4, 5, request), MPI_Pready(0, request), MPI_Pready(1, request);
        } else {
            do MPI_Parrived(request, 1, &flag);
            while (!flag);
            MPI_Parrived(request, 2, &flag);
            EXPECT(!flag && data[ITEMS] == round + ITEMS / 3 && data[0] == -1);
            MPI_Iprobe(0, MPI_ANY_TAG, WORLD, &flag, NO_STATUS), EXPECT(!flag);
            data[ITEMS] = 5;
            MPI_Barrier(WORLD);
        }
        MPI_Wait(&request, &status);
        if (rank == 0) continue;
        MPI_Get_count(&status, I64, &count);
        EXPECT(status.MPI_SOURCE == 0 && status.MPI_TAG == 7 && count == ITEMS);
        EACH(i, 3 * ITEMS) EXPECT(data[i] == (i == ITEMS ? 5 : i % 3 ? -1 : round + i / 3));
    }
    MPI_Request_free(&request);
}

static void *mark_late(void *request) {
    usleep(20000);
    MPI_Pready(1, *(MPI_Request *)request);
    return NULL;
}

CASE(a_request_is_complete_once_all_its_partitions_have_arrived, 2) {
    // The message fills its pieces, so an empty one ends it.
    static char data[2][256 << 10];
    MPI_Request request;
    int flag;
    if (rank == 0) MPI_Psend_init(data, 2, sizeof *data, MPI_CHAR, 1, 0, WORLD, NO_INFO, &request);
    else MPI_Precv_init(data, 2, sizeof *data, MPI_CHAR, 0, 0, WORLD, NO_INFO, &request);
    EACH(round, 500) {
        MPI_Start(&request);
        MPI_Barrier(WORLD);
        if (rank == 0) MPI_Pready(1, request), MPI_Pready(0, request), MPI_Wait(&request, NO_STATUS);
        if (rank == 0) continue;
        EACH(i, 2) for (flag = 0; !flag;) MPI_Parrived(request, 1 - i, &flag);
        EXPECT(!MPI_Test(&request, &flag, NO_STATUS) && flag);
    }
    MPI_Request_free(&request);
}

CASE(an_empty_partition_arrives_only_once_it_is_ready, 2) {
    MPI_Request requests[2];
    int has_arrived;
    MPI_Precv_init(NULL, 2, 0, MPI_INT, left, 0, WORLD, NO_INFO, &requests[0]);
    MPI_Psend_init(NULL, 2, 0, MPI_INT, right, 0, WORLD, NO_INFO, &requests[1]);
    MPI_Startall(2, requests);
    MPI_Parrived(requests[0], 1, &has_arrived);
    EXPECT(!has_arrived);
    MPI_Barrier(WORLD);
    MPI_Pready_range(0, 1, requests[1]);
    while (!has_arrived) MPI_Parrived(requests[0], 1, &has_arrived);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    EACH(i, 2) MPI_Request_free(&requests[i]);
}

CASE(partitioned_requests_match_in_the_order_of_their_making, 2) {
    MPI_Request requests[4];
    pthread_t thread;
    int sent[2][2] = {{1, rank}, {2, rank}}, got[2][2];
    return_errors();
    EACH(peer, 2) {
        int to = rank ^ peer;
        EACH(i, 2) MPI_Psend_init(sent[i], 2, 1, MPI_INT, to, 0, WORLD, NO_INFO, &requests[i]);
        EACH(i, 2) MPI_Precv_init(got[i], 1, 2, MPI_INT, to, 0, WORLD, NO_INFO, &requests[2 + i]);
        REFUSED(MPI_ERR_REQUEST, "MPI_Start", MPI_Pready(0, requests[0]));
        MPI_Startall(4, requests);
        MPI_Pready_range(0, 1, requests[1]);
        MPI_Pready(0, requests[0]);
        REFUSED(MPI_ERR_ARG, "ready already", MPI_Pready(0, requests[0]));
        REFUSED(MPI_ERR_ARG, "no partition 2", MPI_Pready(2, requests[0]));
        REFUSED(MPI_ERR_REQUEST, "MPI_Psend_init", MPI_Pready(0, requests[2]));
        pthread_create(&thread, NULL, mark_late, &requests[0]);
        EXPECT(MPI_Waitall(4, requests, MPI_STATUSES_IGNORE) == MPI_SUCCESS);
        pthread_join(thread, NULL);
        EXPECT(got[0][0] == 1 && got[1][0] == 2 && got[0][1] == to && got[1][1] == to);
        EACH(i, 4) MPI_Request_free(&requests[i]);
    }
}

typedef struct {
    MPI_Request request;
    int queries, frees, cancels, free_code;
} Job;

static int query_job(void *job, MPI_Status *status) {
    ((Job *)job)->queries++;
    status->MPI_TAG = 9;
    return MPI_Status_set_cancelled(status, ((Job *)job)->cancels);
}

static int free_job(void *job) { return ((Job *)job)->frees++, ((Job *)job)->free_code; }
static int cancel_job(void *job, int is_complete) { return ((Job *)job)->cancels += !is_complete, MPI_SUCCESS; }

static MPI_Request start_job(Job *job) {
    *job = (Job){0};
    MPI_Grequest_start(query_job, free_job, cancel_job, job, &job->request);
    return job->request;
}

static void *complete_late(void *job) {
    usleep(20000);
    MPI_Grequest_complete(((Job *)job)->request);
    return NULL;
}

CASE(a_generalised_request_calls_back_once, 1) {
    Job job;
    pthread_t thread;
    MPI_Status status;
    MPI_Request request = start_job(&job);
    int flag;
    MPI_Test(&request, &flag, &status), EXPECT(!flag);
    MPI_Cancel(&request);
    pthread_create(&thread, NULL, complete_late, &job);
    MPI_Wait(&request, &status);
    pthread_join(thread, NULL);
    MPI_Test_cancelled(&status, &flag);
    EXPECT(flag && status.MPI_TAG == 9 && job.queries == 1 && job.frees == 1 && request == MPI_REQUEST_NULL);

    request = start_job(&job);
    MPI_Request_free(&request), EXPECT(job.frees == 0);
    MPI_Grequest_complete(job.request), EXPECT(job.frees == 1 && job.queries == 0);

    return_errors();
    request = start_job(&job), job.free_code = MPI_ERR_IO;
    MPI_Grequest_complete(request);
    MPI_Request_get_status(request, &flag, &status), EXPECT(flag && job.queries == 1 && job.frees == 0);
    EXPECT(MPI_Waitall(1, &request, &status) == MPI_ERR_IN_STATUS && job.frees == 1);
    REFUSED(MPI_ERR_IO, "free function", status.MPI_ERROR);
}

CASE(statuses_leave_their_requests_active, 3) {
    static int ring[ITEMS];
    MPI_Request requests[3] = {MPI_REQUEST_NULL};
    MPI_Status statuses[3];
    int got = -1, late, flag, index, count, indices[3];
    EACH(i, ITEMS) ring[i] = rank + i;
    MPI_Isendrecv_replace(ring, ITEMS, MPI_INT, right, 1, left, 1, WORLD, &requests[1]);
    MPI_Irecv(&late, 1, MPI_INT, rank, 2, WORLD, &requests[2]);
    do MPI_Request_get_status_any(3, requests, &index, &flag, &statuses[0]);
    while (!flag);
    EXPECT(index == 1 && statuses[0].MPI_SOURCE == left && ring[ITEMS - 1] == left + ITEMS - 1);
    MPI_Request_get_status_all(3, requests, &flag, statuses), EXPECT(!flag);
    MPI_Request_get_status_some(3, requests, &count, indices, statuses), EXPECT(count == 1 && indices[0] == 1);
    MPI_Ssend(&rank, 1, MPI_INT, rank, 2, WORLD);
    do MPI_Request_get_status_all(3, requests, &flag, statuses);
    while (!flag);
    EXPECT(statuses[0].MPI_TAG == MPI_ANY_TAG && statuses[2].MPI_TAG == 2 && requests[1] != MPI_REQUEST_NULL);
    MPI_Isendrecv(&rank, 1, MPI_INT, left, 3, &got, 1, MPI_INT, MPI_ANY_SOURCE, 3, WORLD, &requests[0]);
    MPI_Waitall(3, requests, statuses);
    EXPECT(got == right && statuses[0].MPI_SOURCE == right);
    MPI_Request_get_status_some(3, requests, &count, indices, statuses), EXPECT(count == MPI_UNDEFINED);
}

CASE(a_buffered_send_prefers_the_buffer_of_its_communicator, 2) {
    static int data[ITEMS];
    MPI_Comm comm;
    MPI_Request flush;
    void *address;
    int flag, size;
    return_errors();
    MPI_Comm_dup(WORLD, &comm);
    if (rank == 0) {
        MPI_Buffer_attach(&flag, sizeof flag);
        MPI_Comm_attach_buffer(comm, MPI_BUFFER_AUTOMATIC, 0);
        REFUSED(MPI_ERR_BUFFER, "do not fit", MPI_Bsend(data, ITEMS, MPI_INT, 1, 0, WORLD));
        EACH(i, 2) data[ITEMS - 1] = 1 + i, EXPECT(MPI_Bsend(data, ITEMS, MPI_INT, 1, 0, comm) == MPI_SUCCESS);
        MPI_Comm_iflush_buffer(comm, &flush);
        MPI_Test(&flush, &flag, NO_STATUS), EXPECT(!flag);
        MPI_Buffer_flush();
        data[ITEMS - 1] = 3, MPI_Bsend(data, ITEMS, MPI_INT, 1, 0, comm);
    }
    MPI_Barrier(WORLD);
    EACH(i, 3 * rank) MPI_Recv(data, ITEMS, MPI_INT, 0, 0, comm, NO_STATUS), EXPECT(data[ITEMS - 1] == 1 + i);
    MPI_Comm_free(&comm);
    if (rank == 1) return;
    MPI_Wait(&flush, NO_STATUS);
    MPI_Buffer_detach(&address, &size);
    EXPECT(address == &flag && size == sizeof flag);
}
