// Long arrays of requests, and requests that are freed or cancelled.
#include "case.h"

enum { MANY = 1000 };

static int upward(int step) { return step; }
static int downward(int step) { return MANY - 1 - step; }
static int scattered(int step) { return step * 387 % MANY; }

// Completes one request by the `call`th of the four calls, and gives its index.
static int complete_one(int call, MPI_Request *requests) {
    int done = 0, indices[MANY];
    while (!done) {
        if (call == 0) MPI_Waitany(MANY, requests, indices, NO_STATUS), done = 1;
        if (call == 1) MPI_Testany(MANY, requests, indices, &done, NO_STATUS);
        if (call == 2) MPI_Waitsome(MANY, requests, &done, indices, MPI_STATUSES_IGNORE);
        if (call == 3) MPI_Testsome(MANY, requests, &done, indices, MPI_STATUSES_IGNORE);
    }
    EXPECT(done == 1 || done == MPI_UNDEFINED);
    return done == 1 ? indices[0] : MPI_UNDEFINED;
}

CASE(the_one_complete_request_is_found_anywhere_in_a_long_array, 1) {
    int (*orders[])(int) = {upward, downward, scattered};
    static MPI_Request requests[MANY];
    EACH(call, 4) EACH(order, 3) {
        EACH(i, MANY) MPI_Irecv(NULL, 0, I64, 0, i, WORLD, &requests[i]);
        EACH(step, MANY) {
            MPI_Send(NULL, 0, I64, 0, orders[order](step), WORLD);
            EXPECT(complete_one(call, requests) == orders[order](step));
        }
        EXPECT(complete_one(call, requests) == MPI_UNDEFINED);
    }
}

CASE(complete_requests_are_given_in_their_order, 2) {
    static MPI_Request requests[MANY];
    EACH(round, 2) {
        EACH(i, MANY) MPI_Irecv(NULL, 0, I64, left, 0, WORLD, &requests[i]);
        EACH(i, MANY) MPI_Send(NULL, 0, I64, right, 0, WORLD);
        MPI_Sendrecv(NULL, 0, I64, right, 1, NULL, 0, I64, left, 1, WORLD, NO_STATUS);
        EACH(i, MANY) EXPECT(complete_one(round, requests) == i);
    }
}

CASE(a_request_twice_in_an_array_is_refused, 1) {
    MPI_Request requests[2];
    int done, indices[2];
    return_errors();
    MPI_Isend(NULL, 0, I64, MPI_PROC_NULL, 0, WORLD, requests);
    requests[1] = requests[0];
    REFUSED(MPI_ERR_REQUEST, "twice", MPI_Waitall(2, requests, MPI_STATUSES_IGNORE));
    REFUSED(MPI_ERR_REQUEST, "twice", MPI_Testsome(2, requests, &done, indices, MPI_STATUSES_IGNORE));
}

CASE(a_freed_receive_with_gaps_delivers_once, 2) {
    enum { WORDS = 1 << 17 };
    static int64_t cells[2 * WORDS], values[WORDS];
    MPI_Datatype evens;
    MPI_Request request;
    MPI_Type_vector(WORDS, 1, 2, I64, &evens);
    MPI_Type_commit(&evens);
    for (int words = 2; words <= WORDS; words *= 16) {
        EACH(i, WORDS) values[i] = words + i;
        MPI_Irecv(cells, 1, evens, left, 0, WORLD, &request);
        MPI_Request_free(&request);
        MPI_Barrier(WORLD);
        MPI_Ssend(values, words, I64, right, 0, WORLD);
        MPI_Sendrecv(NULL, 0, I64, right, 1, NULL, 0, I64, left, 1, WORLD, NO_STATUS);
        EACH(i, 2 * WORDS) EXPECT(cells[i] == (i % 2 == 0 && i / 2 < words ? words + i / 2 : 0));
        // Freeing further requests must not bring the message back.
        memset(cells, 0, sizeof cells);
        EACH(i, 4) {
            MPI_Irecv(NULL, 0, I64, rank, 2, WORLD, &request);
            MPI_Request_free(&request);
            MPI_Send(NULL, 0, I64, rank, 2, WORLD);
        }
        EXPECT(cells[0] == 0);
    }
}

CASE(a_cancelled_send_needs_no_receive_and_never_arrives, 2) {
    enum { WORDS = 1 << 17, SENDS = 40 };
    static int64_t values[WORDS];
    MPI_Request requests[SENDS];
    MPI_Status status;
    int flag;
    EACH(i, SENDS) (i % 2 ? MPI_Isend : MPI_Issend)(values, i % 2 ? WORDS : 1, I64, right, i, WORLD, &requests[i]);
    for (int i = SENDS - 1; i > 0; i--) {
        MPI_Cancel(&requests[i]);
        MPI_Wait(&requests[i], &status);
        MPI_Test_cancelled(&status, &flag);
        EXPECT(flag);
    }
    // A matched probe has taken the first, which must then be delivered.
    MPI_Message message;
    MPI_Mprobe(left, 0, WORLD, &message, NO_STATUS);
    MPI_Barrier(WORLD);
    MPI_Cancel(&requests[0]);
    MPI_Mrecv(values + 1, 1, I64, &message, NO_STATUS);
    MPI_Wait(&requests[0], &status);
    MPI_Test_cancelled(&status, &flag);
    EXPECT(!flag);
    MPI_Iprobe(left, MPI_ANY_TAG, WORLD, &flag, NO_STATUS);
    EXPECT(!flag);
    MPI_Barrier(WORLD);
    // The receiver may be in MPI_Finalize by now.
    if (rank == 1) return;
    usleep(50000);
    MPI_Issend(values, 1, I64, 1, 0, WORLD, &requests[0]);
    MPI_Cancel(&requests[0]);
    MPI_Wait(&requests[0], &status);
    MPI_Test_cancelled(&status, &flag);
    EXPECT(flag);
}

static int was_cancelled(MPI_Request *request) {
    MPI_Status status;
    int flag;
    MPI_Cancel(request);
    MPI_Wait(request, &status);
    MPI_Test_cancelled(&status, &flag);
    return flag;
}

CASE(a_send_that_was_complete_at_once_is_cancelled_until_it_is_matched, 2) {
    static int64_t values[1 << 17], room[1 << 18];
    MPI_Request request, three[3];
    MPI_Status statuses[3];
    int flag, size;
    MPI_Buffer_attach(room, sizeof room);
    // So many that their credit must come back.
    EACH(round, 100) for (int words = 0; words <= 1 << 17; words = 8 * words + 4) {
        MPI_Isend(values, words, I64, right, 1, WORLD, &request);
        EXPECT(was_cancelled(&request));
        MPI_Ibsend(values, words, I64, round % 2 ? right : rank, 1, WORLD, &request);
        EXPECT(was_cancelled(&request));
        (round % 2 ? MPI_Send_init : MPI_Bsend_init)(values, words, I64, right, 1, WORLD, &request);
        EACH(start, 2) EXPECT(!MPI_Start(&request) && was_cancelled(&request));
        EXPECT(!MPI_Start(&request) && !MPI_Request_get_status(request, &flag, NO_STATUS) && was_cancelled(&request));
        MPI_Request_free(&request);
    }
    MPI_Buffer_detach(&(void *){0}, &size);

    // Only the middle one of three with the same tag goes, through a copy of its handle that has been an integer.
    EACH(i, 3) values[i] = i, MPI_Isend(values + i, 1, I64, right, 2, WORLD, &three[i]);
    request = MPI_Request_fromint(MPI_Request_toint(three[1]));
    MPI_Cancel(&request);
    MPI_Waitall(3, three, statuses);
    EACH(i, 3) EXPECT(!MPI_Test_cancelled(&statuses[i], &flag) && flag == (i == 1));
    MPI_Barrier(WORLD);
    EACH(i, 2) EXPECT(!MPI_Recv(room, 1, I64, left, 2, WORLD, NO_STATUS) && room[0] == 2 * i);

    // One is received and one is probed, so neither can go, and the third does not go in their place.
    MPI_Message message;
    EACH(i, 3) MPI_Isend(values + i, 1, I64, right, 3, WORLD, &three[i]);
    MPI_Recv(room, 1, I64, left, 3, WORLD, NO_STATUS);
    MPI_Mprobe(left, 3, WORLD, &message, NO_STATUS);
    MPI_Barrier(WORLD);
    EXPECT(!was_cancelled(&three[0]) && !was_cancelled(&three[1]));
    MPI_Wait(&three[2], NO_STATUS);
    MPI_Barrier(WORLD);
    EXPECT(!MPI_Mrecv(room, 1, I64, &message, NO_STATUS) && room[0] == 1);
    EXPECT(!MPI_Recv(room, 1, I64, left, 3, WORLD, NO_STATUS) && room[0] == 2);
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &flag, NO_STATUS);
    EXPECT(!flag);
}

CASE(completing_all_requests_sets_each_error_and_completing_one_does_not, 2) {
    enum { WAIT_ALL, TEST_ALL, WAIT_FOR_EACH, WAYS };
    EACH(way, WAYS) {
        int got, done = 0;
        MPI_Request requests[] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL, MPI_REQUEST_NULL};
        MPI_Status statuses[3];
        EACH(i, 3) statuses[i].MPI_ERROR = -1;
        MPI_Irecv(&got, 1, MPI_INT, left, 0, WORLD, &requests[0]);
        MPI_Isend(&rank, 1, MPI_INT, right, 0, WORLD, &requests[2]);
        if (way == WAIT_ALL) MPI_Waitall(3, requests, statuses);
        while (way == TEST_ALL && !done) MPI_Testall(3, requests, &done, statuses);
        EACH(i, way == WAIT_FOR_EACH ? 3 : 0) MPI_Wait(&requests[i], &statuses[i]);
        EACH(i, 3) EXPECT(statuses[i].MPI_ERROR == (way == WAIT_FOR_EACH && i != 1 ? -1 : MPI_SUCCESS));
        EXPECT(got == left && statuses[0].MPI_SOURCE == left);
    }
}

CASE(a_null_or_inactive_request_has_an_empty_status, 1) {
    MPI_Request requests[] = {MPI_REQUEST_NULL, MPI_REQUEST_NULL};
    MPI_Recv_init(NULL, 0, MPI_INT, 0, 0, WORLD, &requests[1]);
    EACH(i, 2) {
        int index, flag;
        MPI_Request *request = &requests[i];
        MPI_Status statuses[7];
        memset(statuses, 7, sizeof statuses);
        MPI_Wait(request, &statuses[0]);
        MPI_Test(request, &flag, &statuses[1]);
        MPI_Waitany(1, request, &index, &statuses[2]);
        MPI_Testany(1, request, &index, &flag, &statuses[3]);
        MPI_Request_get_status(*request, &flag, &statuses[4]);
        MPI_Request_get_status_any(1, request, &index, &flag, &statuses[5]);
        MPI_Request_get_status_all(1, request, &flag, &statuses[6]);
        EACH(j, 7) EXPECT(statuses[j].MPI_SOURCE == MPI_ANY_SOURCE && statuses[j].MPI_TAG == MPI_ANY_TAG);
        EACH(j, 7) EXPECT(statuses[j].MPI_ERROR == MPI_SUCCESS);
    }
    EXPECT(MPI_Request_free(&requests[1]) == MPI_SUCCESS);
}

CASE(requests_before_a_failed_one_keep_their_statuses, 2) {
    enum { SENDS = 300 };
    int64_t data[2] = {7, 8}, got[3];
    MPI_Request requests[SENDS];
    MPI_Status statuses[3];
    return_errors();
    // More requests than a thread keeps spare. Short sends are complete at once, and may share a handle.
    EACH(round, 2) {
        EACH(i, SENDS) MPI_Isend(data, 1, I64, right, i, WORLD, &requests[i]);
        EXPECT(MPI_Request_fromint(MPI_Request_toint(requests[0])) == requests[0]);
        int done = 0;
        while (round && !done) EXPECT(!MPI_Testall(SENDS, requests, &done, MPI_STATUSES_IGNORE));
        EXPECT(!MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE) && requests[SENDS - 1] == MPI_REQUEST_NULL);
        EACH(i, SENDS) MPI_Irecv(got, 1, I64, left, i, WORLD, &requests[i]);
        MPI_Request ended = requests[0];
        EXPECT(!MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE) && got[0] == 7);
        REFUSED(MPI_ERR_REQUEST, "freed", MPI_Wait(&ended, NO_STATUS));
    }
    EACH(i, 3) MPI_Irecv(&got[i], 1, I64, left, i, WORLD, &requests[i]), statuses[i].MPI_ERROR = -1;
    EACH(i, 3) MPI_Send(data, 1 + i % 2, I64, right, i, WORLD);
    EXPECT(MPI_Waitall(3, requests, statuses) == MPI_ERR_IN_STATUS);
    EACH(i, 3) {
        int class;
        MPI_Error_class(statuses[i].MPI_ERROR, &class);
        EXPECT(class == (i == 1 ? MPI_ERR_TRUNCATE : MPI_SUCCESS) && requests[i] == MPI_REQUEST_NULL);
        EXPECT(statuses[i].MPI_TAG == i && statuses[i].MPI_SOURCE == left);
    }
}
