! Writes to `outputs` what caller.c's `values` writes.
program caller
  use, intrinsic :: iso_c_binding
  use net
  implicit none
  integer(c_int64_t), parameter :: sizes(4) = [0, 1, 37, 301]
  real(c_float) :: inputs(256 * 301), w(8, 4), w_gradient(8, 4)
  real(c_double) :: found(2)
  logical(c_bool) :: is_large(2)
  integer :: n, file

  open (newunit=file, file='inputs', access='stream', action='read')
  read (file) inputs
  close (file)
  w = reshape(inputs(2:), shape(w))
  open (newunit=file, file='outputs', access='stream', status='replace')
  do n = 1, size(sizes)
    call compute(sizes(n))
  end do
  close (file)

  if (net_pick(2_c_int64_t, [1d0, 2d0, 3d0, 4d0, 5d0], [3, 0], 1_c_int64_t, .true._c_bool, found, is_large, &
               c_null_ptr, 0) /= 0) error stop 'pick'
  if (any(nint(found) /= [-5, -2]) .or. any(is_large .neqv. [.true., .false.])) error stop 'picked wrongly'
  if (dense(-1_c_int64_t, w, w, 1d0, w_gradient, c_null_ptr, 0) /= net_bad_extent) error stop 'no status'
  if (.not. c_associated(dense_error(net_bad_extent))) error stop 'no message'

contains

  subroutine compute(rows)
    integer(c_int64_t), intent(in) :: rows
    real(c_float) :: x(8, rows), y(4, rows), x_gradient(8, rows), z(8, rows)
    integer(c_int8_t), allocatable, target :: workspace(:)
    allocate (workspace(max(dense_workspace(rows, 2), dense_backward_workspace(rows, 2))))
    x = reshape(inputs, shape(x))
    if (dense(N=rows, x=x, w=w, gain=0.7d0, result=y, workspace=c_loc(workspace), threads=2) /= 0) error stop 'forward'
    if (dense_backward(rows, x, w, 0.7d0, inputs(3:), x_gradient, w_gradient, c_loc(workspace), 2) /= 0) error stop 'back'
    if (net_network(rows, inputs, z, c_null_ptr, 0) /= 0) error stop 'network'
    write (file) y, x_gradient, w_gradient, z
  end subroutine compute

end program caller
