select 6 / guests as id from public.party
