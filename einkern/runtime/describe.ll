; Telling one call's arguments from another's. `%record->field` is the address of a field of a structure in records.py.

declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare ptr @PyLong_FromVoidPtr(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare void @PyErr_Clear()

@py.none = external global i8
@py.bool = external global i8
@py.int = external global i8
@py.float = external global i8
@numpy.ndarray = external global i8

; Another library's arrays, read through DLPack's C exchange interface. Zeros until one is registered.
@guest = global [$GUEST_BYTES x i8] zeroinitializer, align 8

define internal i1 @is_guest(ptr %type) {
  %guest = getelementptr i8, ptr @guest, i64 0
  %main = load ptr, ptr %guest->type
  %other = load ptr, ptr %guest->subtype
  %is_main = icmp eq ptr %type, %main
  %is_other = icmp eq ptr %type, %other
  %either = or i1 %is_main, %is_other
  ret i1 %either
}

; Fills %tensor and returns where its elements begin, or null if they are not aligned in the host's memory.
define internal ptr @view_guest(ptr %object, ptr %tensor) {
entry:
  %guest = getelementptr i8, ptr @guest, i64 0
  %view = load ptr, ptr %guest->view
  %status = call i32 %view(ptr %object, ptr %tensor)
  %refused = icmp ne i32 %status, 0
  br i1 %refused, label %fail, label %check
check:
  %base = load ptr, ptr %tensor->data
  %offset = load i64, ptr %tensor->byte_offset
  %data = getelementptr i8, ptr %base, i64 %offset
  %bits = load i8, ptr %tensor->bits
  %size = lshr i8 %bits, 3
  %mask = sub i8 %size, 1
  %low = ptrtoint ptr %data to i8
  %excess = and i8 %low, %mask
  %aligned = icmp eq i8 %excess, 0
  %device = load i32, ptr %tensor->device_type
  %on_host = icmp eq i32 %device, 1
  %usable = and i1 %aligned, %on_host
  %result = select i1 %usable, ptr %data, ptr null
  ret ptr %result
fail:
  call void @PyErr_Clear()
  ret ptr null
}

; Stores what `%question(%object)` returns, which is True or False.
define internal void @write_answer(ptr %question, ptr %object, ptr %cell) {
entry:
  %answer = call ptr @PyObject_CallOneArg(ptr %question, ptr %object)
  store ptr %answer, ptr %cell
  call void @Py_DecRef(ptr %answer)
  %failed = icmp eq ptr %answer, null
  br i1 %failed, label %fail, label %done
fail:
  call void @PyErr_Clear()
  br label %done
done:
  ret void
}

define internal ptr @write_layout(ptr %cells, i32 %rank.narrow, ptr %shape, ptr %strides) {
  %rank = zext i32 %rank.narrow to i64
  store i64 %rank, ptr %cells
  %bytes = mul i64 %rank, 8
  %shape.cells = getelementptr i64, ptr %cells, i64 1
  call ptr @memcpy(ptr %shape.cells, ptr %shape, i64 %bytes)
  %strides.cells = getelementptr i64, ptr %shape.cells, i64 %rank
  call ptr @memcpy(ptr %strides.cells, ptr %strides, i64 %bytes)
  %end = getelementptr i64, ptr %strides.cells, i64 %rank
  ret ptr %end
}

; How many cells describe an item, or 0 if it cannot go to a launcher as it is.
define internal i64 @cells_for(ptr %object) {
entry:
  %overflow = alloca i32
  %tensor = alloca [$TENSOR_BYTES x i8], align 8
  %type = load ptr, ptr %object->type
  %is_array = icmp eq ptr %type, @numpy.ndarray
  br i1 %is_array, label %array.size, label %not_array
array.size:
  %array = getelementptr i8, ptr %object, i64 0
  %rank.narrow = load i32, ptr %array->rank
  %rank = zext i32 %rank.narrow to i64
  %layout = mul i64 %rank, 2
  %cells = add i64 %layout, 3
  %flags = load i32, ptr %array->flags
  %flag = and i32 %flags, 256 ; NPY_ARRAY_ALIGNED
  %aligned = icmp ne i32 %flag, 0
  %array.cells = select i1 %aligned, i64 %cells, i64 0
  ret i64 %array.cells
not_array:
  %is_guest = call i1 @is_guest(ptr %type)
  br i1 %is_guest, label %guest.view, label %not_guest
guest.view:
  %data = call ptr @view_guest(ptr %object, ptr %tensor)
  %usable = icmp ne ptr %data, null
  br i1 %usable, label %guest.size, label %not_guest
guest.size:
  %guest.rank.narrow = load i32, ptr %tensor->rank
  %guest.rank = zext i32 %guest.rank.narrow to i64
  %guest.layout = mul i64 %guest.rank, 2
  %guest.cells = add i64 %guest.layout, 5
  ret i64 %guest.cells
not_guest:
  %is_int = icmp eq ptr %type, @py.int
  br i1 %is_int, label %int.size, label %other.size
int.size:
  call i64 @PyLong_AsLongLongAndOverflow(ptr %object, ptr %overflow)
  %excess = load i32, ptr %overflow
  %fits = icmp eq i32 %excess, 0
  %int.cells = zext i1 %fits to i64
  ret i64 %int.cells
other.size:
  %is_float = icmp eq ptr %type, @py.float
  %is_bool = icmp eq ptr %type, @py.bool
  %is_none = icmp eq ptr %object, @py.none
  %is_number = or i1 %is_float, %is_bool
  %known = or i1 %is_number, %is_none
  %other.cells = zext i1 %known to i64
  ret i64 %other.cells
}

; Writes an item's type, and an array's dtype, rank, shape and strides. Returns where the next item goes.
define internal ptr @write_cells(ptr %object, ptr %cells) {
entry:
  %tensor = alloca [$TENSOR_BYTES x i8], align 8
  %type = load ptr, ptr %object->type
  store ptr %type, ptr %cells
  %dtype.cell = getelementptr i64, ptr %cells, i64 1
  %after_dtype = getelementptr i64, ptr %cells, i64 2
  %is_array = icmp eq ptr %type, @numpy.ndarray
  br i1 %is_array, label %array.layout, label %not_array
array.layout:
  %array = getelementptr i8, ptr %object, i64 0
  %dtype = load ptr, ptr %array->dtype
  %code = load i64, ptr %dtype->code
  %flags = load i32, ptr %array->flags
  %flag = and i32 %flags, 1024 ; NPY_ARRAY_WRITEABLE
  %writable = icmp ne i32 %flag, 0
  %read_only = xor i64 %code, -1
  %marked = select i1 %writable, i64 %code, i64 %read_only
  store i64 %marked, ptr %dtype.cell
  %rank = load i32, ptr %array->rank
  %shape = load ptr, ptr %array->shape
  %strides = load ptr, ptr %array->strides
  %end = call ptr @write_layout(ptr %after_dtype, i32 %rank, ptr %shape, ptr %strides)
  ret ptr %end
not_array:
  %is_guest = call i1 @is_guest(ptr %type)
  br i1 %is_guest, label %guest.layout, label %done
guest.layout:
  call ptr @view_guest(ptr %object, ptr %tensor)
  %guest.code.narrow = load i32, ptr %tensor->code ; with its bits and lanes
  %guest.code = zext i32 %guest.code.narrow to i64
  store i64 %guest.code, ptr %dtype.cell
  %guest.rank = load i32, ptr %tensor->rank
  %guest.shape = load ptr, ptr %tensor->shape
  %guest.strides = load ptr, ptr %tensor->strides
  %first.cell = call ptr @write_layout(ptr %after_dtype, i32 %guest.rank, ptr %guest.shape, ptr %guest.strides)
  %second.cell = getelementptr i64, ptr %first.cell, i64 1
  %guest = getelementptr i8, ptr @guest, i64 0
  %first = load ptr, ptr %guest->first_question
  %second = load ptr, ptr %guest->second_question
  call void @write_answer(ptr %first, ptr %object, ptr %first.cell)
  call void @write_answer(ptr %second, ptr %object, ptr %second.cell)
  %guest.end = getelementptr i64, ptr %second.cell, i64 1
  ret ptr %guest.end
done:
  ret ptr %dtype.cell
}

; describe(items: tuple) -> bytes | None
define ptr @describe(ptr %self, ptr %items) {
entry:
  %count = call i64 @PyTuple_Size(ptr %items)
  br label %measure
measure:
  %i = phi i64 [0, %entry], [%i.next, %measure.item]
  %total = phi i64 [0, %entry], [%total.next, %measure.item]
  %measuring = icmp slt i64 %i, %count
  br i1 %measuring, label %measure.item, label %allocate
measure.item:
  %measured = call ptr @PyTuple_GetItem(ptr %items, i64 %i)
  %size = call i64 @cells_for(ptr %measured)
  %i.next = add i64 %i, 1
  %total.next = add i64 %total, %size
  %known = icmp ne i64 %size, 0
  br i1 %known, label %measure, label %unknown
unknown:
  call void @Py_IncRef(ptr @py.none)
  ret ptr @py.none
allocate:
  %bytes = mul i64 %total, 8
  %description = call ptr @PyBytes_FromStringAndSize(ptr null, i64 %bytes)
  %failed = icmp eq ptr %description, null
  br i1 %failed, label %done, label %begin
begin:
  %first = call ptr @PyBytes_AsString(ptr %description)
  br label %write
write:
  %j = phi i64 [0, %begin], [%j.next, %write.item]
  %cells = phi ptr [%first, %begin], [%cells.next, %write.item]
  %writing = icmp slt i64 %j, %count
  br i1 %writing, label %write.item, label %done
write.item:
  %written = call ptr @PyTuple_GetItem(ptr %items, i64 %j)
  %cells.next = call ptr @write_cells(ptr %written, ptr %cells)
  %j.next = add i64 %j, 1
  br label %write
done:
  ret ptr %description
}

define internal ptr @data_of(ptr %object) {
entry:
  %tensor = alloca [$TENSOR_BYTES x i8], align 8
  %type = load ptr, ptr %object->type
  %is_guest = call i1 @is_guest(ptr %type)
  br i1 %is_guest, label %guest.data, label %array.data
guest.data:
  %viewed = call ptr @view_guest(ptr %object, ptr %tensor)
  ret ptr %viewed
array.data:
  %array = getelementptr i8, ptr %object, i64 0
  %data = load ptr, ptr %array->data
  ret ptr %data
}

; address(array) -> int
define ptr @address(ptr %self, ptr %array) {
  %data = call ptr @data_of(ptr %array)
  %number = call ptr @PyLong_FromVoidPtr(ptr %data)
  ret ptr %number
}
